// Adds llama_kv_cells::seq_pos_get's index to older trees, which count a sequence's cells but cannot list them.
#pragma once

#include <ggml-paged-hooks.h>

#include <set>

namespace ggml_paged::by_version {

// The index is filled only for a paged cache, and is otherwise empty, because stock copies its cells for every batch.
class CellIndex {
public:
    using Entries = std::set<std::pair<int32_t, uint32_t>>;

    // Returns the sequence's tokens as (position, cell).
    const Entries & of(int32_t sequence) const {
        static const Entries none;
        return by_sequence_.empty() ? none : by_sequence_[sequence];
    }

    void add(CellTables & tables, int32_t sequence, int32_t position, uint32_t cell) {
        hooks::cell_gains(tables, sequence, position, cell);
        by_sequence_.resize(LLAMA_MAX_SEQ);
        by_sequence_[sequence].emplace(position, cell);
    }

    void remove(CellTables & tables, int32_t sequence, int32_t position, uint32_t cell) {
        hooks::cell_loses(tables, sequence, cell);
        by_sequence_[sequence].erase({position, cell});
    }

    void clear() { by_sequence_.clear(); }

private:
    std::vector<Entries> by_sequence_;
};

} // namespace ggml_paged::by_version
