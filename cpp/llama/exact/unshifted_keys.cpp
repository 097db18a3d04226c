#include "cpp/llama/exact/unshifted_keys.h"

#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/paged_context.h"

#include <llama-impl.h>

#include <cstring>

namespace ggml_paged {
namespace {

// Saves the keys that are not to be shifted, those of cached blocks included, and restores them when it is destroyed.
class UnshiftedKeys {
public:
    UnshiftedKeys(const llama_kv_cache & cache, const CellTables & tables) {
        const Pool & pool = tables.pool();
        std::vector<KvBlocks::Copy> runs;
        for (int32_t cell = 0; cell < pool.cells(); ++cell) {
            if (pool.references(cell) > 0 ? tables.cells().get_shift(cell) == 0
                                          : pool.is_pinned(cell / pool.block_size())) {
                KvBlocks::add_copy(runs, cell, cell);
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
        for (const auto & [address, bytes] : saved_) {
            std::memcpy(address, bytes.data(), bytes.size());
        }
    }

private:
    std::vector<std::pair<char *, std::vector<char>>> saved_;
};

} // namespace

std::shared_ptr<void> keep_unshifted_keys(const llama_context & context, const llama_kv_cache & cache) {
    const PagedContext * paged = PagedContext::of(context);
    if (paged == nullptr || !paged->is_exact()) {
        return nullptr;
    }
    try {
        return std::make_shared<UnshiftedKeys>(cache, *ggml_paged_cache_access::cells(cache).paged);
    } catch (const std::bad_alloc &) {
        LLAMA_LOG_ERROR("ggml-paged: out of memory to save other sequences' keys during a K-shift: they may change\n");
        return nullptr;
    }
}

} // namespace ggml_paged
