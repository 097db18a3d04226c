// Implements the methods of CellTables that map between a sequence's tokens, positions and cells. Under M-RoPE a
// token's index is not its position: an image's tokens share one position, and are ordered by row and column.
#include "cpp/llama/memory/cell_tables.h"

#include "cpp/versions/library.h"

#include <algorithm>

namespace ggml_paged {

CellToken CellTables::token_in(uint32_t cell) const {
    const llama_kv_cell_ext & extra = cells_.ext_get(cell);
    return {cells_.pos_get(cell), extra.y, extra.x, by_version::token_id(extra, by_version::best)};
}

void CellTables::add_cell(int32_t sequence, uint32_t cell, const CellToken & token) {
    if (cells_.is_empty(cell)) {
        llama_kv_cell_ext extra;
        extra.y = token.row;
        extra.x = token.column;
        by_version::set_token_id(extra, token.id, by_version::best);
        cells_.pos_set(cell, token.position);
        cells_.ext_set(cell, extra);
    }
    cells_.seq_add(cell, sequence);
    mark_stale(sequence, token.position);
    if (indexer_ != nullptr) {
        indexer_->add_cell(sequence, cell, token);
    }
}

std::vector<int32_t> CellTables::owners_of(int32_t cell) const {
    std::vector<int32_t> owners;
    for (int32_t sequence = 0; static_cast<int32_t>(owners.size()) < pool_.references(cell); ++sequence) {
        if (cells_.seq_has(cell, sequence)) {
            owners.push_back(sequence);
        }
    }
    return owners;
}

int32_t CellTables::tokens_at(int32_t sequence, int32_t position) const {
    const auto & entries = cells_.seq_pos_get(sequence);
    return static_cast<int32_t>(
        std::distance(entries.lower_bound({position, 0}), entries.lower_bound({position + 1, 0})));
}

hooks::Cells CellTables::cells_between(int32_t sequence, int32_t begin, int32_t end) const {
    const auto & entries = cells_.seq_pos_get(sequence);
    hooks::Cells cells;
    for (auto entry = entries.lower_bound({begin, 0}); entry != entries.end() && entry->first < end; ++entry) {
        cells.push_back(entry->second);
    }
    return cells;
}

// The result is shorter if the sequence ends first.
hooks::Cells CellTables::cells_of(int32_t sequence, int32_t first, int32_t count) const {
    const auto & entries = cells_.seq_pos_get(sequence);
    count = std::min(count, length(sequence) - first);
    if (count <= 0) {
        return {};
    }
    // Nearly all calls ask for tokens near the sequence's end, so the search goes backwards through its runs.
    int32_t after = length(sequence) - first;
    auto run = current_runs(sequence).rbegin();
    for (; run->length < after; ++run) {
        after -= run->length;
    }
    const auto start = entries.find({run->position + run->length - after, run->slot + run->length - after});

    // llama.cpp sorts an image's tokens by cell, so all the tokens of a position are taken and sorted by coordinates.
    auto entry = entries.lower_bound({start->first, 0});
    const auto skipped = static_cast<size_t>(std::distance(entry, start));
    hooks::Cells cells;
    for (int32_t last = -1; entry != entries.end() && (cells.size() < skipped + count || entry->first == last);
         ++entry) {
        cells.push_back(entry->second);
        last = entry->first;
    }
    if (content_.has_coordinates()) {
        const auto key = [&](uint32_t cell) { return std::pair(token_in(cell).coordinates(), cell); };
        std::sort(cells.begin(), cells.end(), [&](uint32_t a, uint32_t b) { return key(a) < key(b); });
    }
    cells.erase(cells.begin(), cells.begin() + static_cast<std::ptrdiff_t>(skipped));
    cells.resize(count);
    return cells;
}

int32_t CellTables::position_after(int32_t sequence, int32_t length) const {
    if (!content_.has_coordinates()) {
        return length;
    }
    const hooks::Cells next = cells_of(sequence, length, 1);
    return next.empty() ? cells_.seq_pos_max(sequence) + 1 : cells_.pos_get(next[0]);
}

} // namespace ggml_paged
