// Saves some of a sequence's cells in a snapshot, and restores them: a sliding window, or a partly full last block.
#pragma once

#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/memory/snapshot_io.h"

namespace ggml_paged {

// Returns the size of `count` saved cells.
size_t saved_size(const CellTables & tables, size_t count);

// Writes the number of the cells, then the position and token of each, and then their KV.
void save_cells(const CellTables & tables, const hooks::Cells & cells, SnapshotWriter & out);

// Adds the saved cells to the sequence, and returns the cells that were copied and not shared. Throws if they do not
// fit, and may then have added some.
//
// When restoring a sliding window, pass the full-attention pool as `full`; the sequence must have its blocks there.
// Sequences that share a token's cell in `full` have the same KV for it in the window too, so the window's cell is
// shared if any of them still has it. A window's pool therefore never needs more cells than `full` has in use.
hooks::Cells restore_cells(CellTables & tables, int32_t sequence, SnapshotReader & in,
                           const CellTables * full = nullptr);

} // namespace ggml_paged
