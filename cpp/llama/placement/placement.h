// Chooses the cells for new tokens. This replaces llama_kv_cache::find_slot on the paged path.
#pragma once

#include "cpp/llama/memory/cell_tables.h"

#include <map>
#include <optional>
#include <vector>

namespace ggml_paged {

// A Placement is a dry run in which each choice of a cell sees the choices before it. It changes only the pool's
// reference counts, and its destructor undoes that. Stock's own dry run writes the cells, and cannot bring back the
// tokens that it purges from a sliding window.
//
// Tokens that have left the sliding window stay until their blocks are needed, so that a sequence can be rolled back as
// far as possible. A chosen cell may therefore still contain such a token: call CellTables::purge_cells before using
// the cell.
class Placement {
public:
    explicit Placement(CellTables & tables);
    Placement(const Placement &) = delete;
    Placement & operator=(const Placement &) = delete;
    ~Placement();

    // Returns a cell for each token of each micro-batch, or an empty list if any token cannot be placed.
    std::vector<hooks::Cells> place(const llama_ubatch * ubatches, size_t count);

    // Returns `count` cells for one sequence, starting a new block if one is free. Returns an empty list if the cells
    // do not all fit.
    hooks::Cells place_in_new_blocks(size_t count);

private:
    using Entry = std::pair<int32_t, uint32_t>; // (position, cell)

    // Lists the tokens that a sequence has in a sliding window's cache, oldest first: those already in cells, and then
    // those that this dry run has placed. Tokens that the dry run has released are left out.
    struct WindowTokens {
        std::set<Entry>::const_iterator existing;
        std::set<Entry>::const_iterator existing_end;
        std::vector<Entry> placed;
        size_t dropped_of_placed = 0;
        int32_t last = -1; // This is the sequence's highest position.

        const Entry & oldest() const { return existing != existing_end ? *existing : placed[dropped_of_placed]; }

        void drop_oldest() {
            if (existing != existing_end) {
                ++existing;
            } else {
                ++dropped_of_placed;
            }
        }
    };

    void find_rollback_positions(const llama_ubatch * ubatches, size_t count);
    bool can_extend(int32_t sequence);
    hooks::Cells place(const llama_ubatch & ubatch);
    std::optional<int32_t> allocate_cell(Tail tail, int32_t owners);
    bool release_expired_block();

    CellTables & tables_;
    Pool & pool_;
    std::map<int32_t, WindowTokens> window_tokens_; // [sequence]; empty unless the cache has a sliding window
    std::vector<int32_t> retained_;
    std::vector<int32_t> released_;
};

} // namespace ggml_paged
