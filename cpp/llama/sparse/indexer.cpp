// Implements the methods of CellTables that keep a sparse-attention model's indexer in step with its attention.
#include "cpp/common/error.h"
#include "cpp/llama/memory/cell_tables.h"

#include <algorithm>

namespace ggml_paged {

// The indexer's tables have no content and choose no cell. They only count what its cache holds.
void CellTables::pair_with_indexer(llama_kv_cells & cells, int32_t * stale_from) {
    cells.paged = std::make_shared<CellTables>(context_, cells, pool_.blocks(), KvBlocks({}, {}, pool_.block_size()),
                                               attention_window_, false);
    indexer_ = cells.paged.get();
    indexer_->attention_tables_ = this;
    indexer_->stale_from_ = stale_from;
}

// Some indexers score groups of tokens, by a pooled key that lies in the row of the group's last token. llama.cpp
// remembers each sequence's groups, and uses that part of every other row as scratch space, in cached blocks too. So a
// sequence's pooled keys are computed again, from the tokens' own keys, wherever we have changed its cells.
void CellTables::mark_stale(int32_t sequence, int32_t position) {
    if (stale_from_ != nullptr) {
        stale_from_[sequence] = std::min(stale_from_[sequence], position);
    }
}

void CellTables::check_indexer() const {
    indexer_->check();
    for (int32_t sequence = 0; sequence < LLAMA_MAX_SEQ; ++sequence) {
        if (cells_.seq_pos_get(sequence) != indexer_->cells_.seq_pos_get(sequence)) {
            fail(GGML_PAGED_INTERNAL, "the indexer has sequence ", sequence, " in other cells than attention has");
        }
    }
}

} // namespace ggml_paged
