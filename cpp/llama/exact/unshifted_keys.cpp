// To shift one sequence, llama.cpp rotates every key in the cache, most of them by nothing. That may round a key again,
// and under YaRN it scales it, so exact mode puts the others back.
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/paged_context.h"

#include <llama-impl.h>

#include <cstring>

namespace ggml_paged {
namespace {

class UnshiftedKeys {
public:
    UnshiftedKeys(const llama_kv_cache & cache, const CellTables & tables) {
        const Pool & pool = tables.pool();
        std::vector<KvBlocks::Copy> runs;
        for (int32_t slot = 0; slot < pool.cells(); ++slot) {
            if (pool.references(slot) > 0 ? tables.cells().get_shift(slot) == 0
                                          : pool.is_pinned(slot / pool.block_size())) {
                KvBlocks::add_copy(runs, slot, slot);
            }
        }
        for (const auto & layer : ggml_paged_cache_access::layers(cache)) {
            for (const KvBlocks::Copy & run : runs) {
                char * const first = static_cast<char *>(layer.k->data) + run.from * layer.k->nb[1];
                saved_.emplace_back(first, std::vector<char>(first, first + run.cells * layer.k->nb[1]));
            }
        }
    }

    UnshiftedKeys(const UnshiftedKeys &) = delete;
    UnshiftedKeys & operator=(const UnshiftedKeys &) = delete;

    ~UnshiftedKeys() {
        for (const auto & [place, bytes] : saved_) {
            std::memcpy(place, bytes.data(), bytes.size());
        }
    }

private:
    std::vector<std::pair<char *, std::vector<char>>> saved_;
};

} // namespace

std::shared_ptr<void> hooks::keep_unshifted_keys(const llama_context & context, const llama_kv_cache & cache) {
    const PagedContext * paged = PagedContext::of(context);
    if (paged == nullptr || !paged->is_exact()) {
        return nullptr;
    }
    try {
        return std::make_shared<UnshiftedKeys>(cache, *ggml_paged_cache_access::cells(cache).paged);
    } catch (const std::bad_alloc &) {
        LLAMA_LOG_ERROR("ggml-paged: no memory to keep the keys that a shift leaves: they may change\n");
        return nullptr;
    }
}

} // namespace ggml_paged
