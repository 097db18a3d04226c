#include "cpp/llama/memory/saved_cells.h"

#include "cpp/llama/placement/placement.h"

namespace ggml_paged {
namespace {

// Returns the window's cell for this token in another sequence that shares the token's full-attention cell, if any.
std::optional<uint32_t> find_shared(const CellTables & window, const CellTables & full, int32_t sequence,
                                    const CellToken & token) {
    const auto & own = full.cells().seq_pos_get(sequence);
    const auto in_full = own.lower_bound({token.position, 0});
    if (in_full == own.end() || in_full->first != token.position) {
        return std::nullopt;
    }
    for (const int32_t holder : full.owners_of(static_cast<int32_t>(in_full->second))) {
        const auto & entries = window.cells().seq_pos_get(holder);
        for (auto entry = entries.lower_bound({token.position, 0});
             holder != sequence && entry != entries.end() && entry->first == token.position; ++entry) {
            if (window.token_in(entry->second).coordinates() == token.coordinates()) {
                return entry->second;
            }
        }
    }
    return std::nullopt;
}

} // namespace

size_t saved_size(const CellTables & tables, size_t count) {
    return sizeof(uint32_t) + count * (sizeof(CellToken) + tables.content().cell_bytes());
}

void save_cells(const CellTables & tables, const hooks::Cells & cells, SnapshotWriter & out) {
    const auto count = static_cast<uint32_t>(cells.size());
    out.write(&count, sizeof(count));
    std::vector<KvBlocks::Copy> copies;
    for (uint32_t i = 0; i < count; ++i) {
        const CellToken token = tables.token_in(cells[i]);
        out.write(&token, sizeof(token));
        KvBlocks::add_copy(copies, static_cast<int32_t>(cells[i]), static_cast<int32_t>(i));
    }
    if (char * to = out.advance(count * tables.content().cell_bytes())) {
        tables.content().read_cells(copies, count, to);
    }
}

// The shared cells are added first, because making room for the others may take the cells of expired tokens.
hooks::Cells restore_cells(CellTables & tables, int32_t sequence, SnapshotReader & in, const CellTables * full) {
    uint32_t count = 0;
    in.read(&count, sizeof(count));
    const char * saved_tokens = in.advance(count * sizeof(CellToken));
    const char * saved_kv = in.advance(count * tables.content().cell_bytes());

    std::vector<std::pair<int32_t, CellToken>> unshared; // (index among the saved cells, token)
    for (uint32_t i = 0; i < count; ++i) {
        CellToken token{};
        std::memcpy(&token, saved_tokens + i * sizeof(token), sizeof(token));
        if (const std::optional<uint32_t> cell =
                full != nullptr ? find_shared(tables, *full, sequence, token) : std::nullopt) {
            tables.add_cell(sequence, *cell, token);
        } else {
            unshared.emplace_back(i, token);
        }
    }
    if (unshared.empty()) {
        return {};
    }

    tables.prefixes().evict_until_free(1); // A last block needs one free block. A window's pool has none to evict.
    hooks::Cells cells = Placement(tables).place_in_new_blocks(unshared.size());
    if (cells.empty()) {
        fail(GGML_PAGED_POOL_FULL, "too few cells are free for a snapshot");
    }
    tables.purge_cells(cells);
    std::vector<KvBlocks::Copy> copies;
    for (size_t i = 0; i < cells.size(); ++i) {
        KvBlocks::add_copy(copies, unshared[i].first, static_cast<int32_t>(cells[i]));
    }
    tables.content().write_cells(copies, count, saved_kv);
    for (size_t i = 0; i < cells.size(); ++i) {
        tables.add_cell(sequence, cells[i], unshared[i].second);
    }
    return cells;
}

} // namespace ggml_paged
