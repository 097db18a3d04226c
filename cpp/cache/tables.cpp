#include "cpp/cache/tables.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"
#include "cpp/common/hash.h"

namespace ggml_paged {

Tables::Tables(int32_t blocks, int32_t block_size, int32_t window, HashFunction hash)
    : pool_(blocks, block_size), window_(window), prefixes_(*this, hash != nullptr ? hash : hash_bytes) {
    require_at_least(window, 0, "window");
}

// The last token's block stays even under a window of 1, because it marks where the sequence ends.
int32_t Tables::first_block_needed(int32_t position) const {
    return window_ > 0 ? std::max(0, position - std::max(1, window_ - 1)) / pool_.block_size() : 0;
}

int64_t Tables::most_blocks_held(int64_t tokens, int32_t chunk) const {
    const int64_t in_window = int64_t{pool_.block_size()} + window_ + chunk;
    return ceil_div<int64_t>(window_ > 0 ? std::min(tokens, in_window) : tokens, pool_.block_size());
}

void Tables::truncate(int32_t sequence, int32_t length) {
    drop_after(sequence, length);
    prefixes_.rewind(sequence, length / pool_.block_size());
}

ggml_paged_cache_stats Tables::stats() const {
    ggml_paged_cache_stats stats{};
    stats.block_size = pool_.block_size();
    stats.total_blocks = pool_.blocks();
    stats.used_blocks = pool_.used_blocks();
    stats.cached_blocks = pool_.cached_blocks();
    stats.free_blocks = pool_.free_blocks();
    stats.used_slots = pool_.used_cells();
    stats.sequences = static_cast<int32_t>(sequences().size());
    prefixes_.add_to(stats);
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
    std::vector<int32_t> holders(pool_.cells());
    std::vector<ggml_paged_run> held;
    for (const int32_t sequence : sequences()) {
        held.clear();
        runs(sequence, held);
        int32_t tokens = window_ > 0 && !held.empty() ? held[0].position : 0;
        for (const ggml_paged_run & run : held) {
            if (run.slot < 0 || run.length > pool_.cells() - run.slot) {
                fail(GGML_PAGED_INTERNAL, "sequence ", sequence, " holds cells outside the pool, from ", run.slot);
            }
            for (int32_t i = 0; i < run.length; ++i) {
                ++holders[run.slot + i];
            }
            tokens += run.length;
        }
        if (tokens != length(sequence)) {
            fail(GGML_PAGED_INTERNAL, "sequence ", sequence, " has ", length(sequence), " tokens in ", tokens,
                 " cells");
        }
    }
    pool_.check(holders);
}

} // namespace ggml_paged
