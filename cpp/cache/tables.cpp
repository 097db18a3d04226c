#include "cpp/cache/tables.h"

#include "cpp/common/error.h"

namespace ggml_paged {

ggml_paged_cache_stats Tables::stats() const {
    ggml_paged_cache_stats stats{};
    stats.block_size = pool_.block_size();
    stats.total_blocks = pool_.blocks();
    stats.used_blocks = pool_.used_blocks();
    stats.free_blocks = pool_.free_blocks();
    stats.used_slots = pool_.used_slots();
    stats.sequences = static_cast<int32_t>(sequences().size());
    return stats;
}

std::vector<int32_t> Tables::block_holders() const {
    std::vector<int32_t> holders(pool_.blocks(), -1);
    std::vector<ggml_paged_run> held;
    for (const int32_t sequence : sequences()) {
        held.clear();
        runs(sequence, held);
        for (const ggml_paged_run & run : held) {
            const int32_t last = (run.slot + run.length - 1) / pool_.block_size();
            for (int32_t block = run.slot / pool_.block_size(); block <= last; ++block) {
                holders[block] = sequence;
            }
        }
    }
    return holders;
}

void Tables::check() const {
    std::vector<int32_t> holders(pool_.slots());
    std::vector<ggml_paged_run> held;
    for (const int32_t sequence : sequences()) {
        held.clear();
        runs(sequence, held);
        int32_t tokens = 0;
        for (const ggml_paged_run & run : held) {
            if (run.slot < 0 || run.length > pool_.slots() - run.slot) {
                fail(GGML_PAGED_INTERNAL, "sequence ", sequence, " holds slots outside the pool, from ", run.slot);
            }
            for (int32_t i = 0; i < run.length; ++i) {
                ++holders[run.slot + i];
            }
            tokens += run.length;
        }
        if (tokens != length(sequence)) {
            fail(GGML_PAGED_INTERNAL, "sequence ", sequence, " has ", length(sequence), " tokens in ", tokens,
                 " slots");
        }
    }
    pool_.check(holders);
}

} // namespace ggml_paged
