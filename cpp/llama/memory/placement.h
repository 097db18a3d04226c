#pragma once

#include "cpp/llama/memory/cell_tables.h"

#include <map>
#include <optional>
#include <vector>

namespace ggml_paged {

// A dry run that chooses cells, each choice seeing those before it. It changes the pool's counts alone, and undoes that
// when it ends. Stock's own dry run writes the cells, and cannot bring back what it purges from a sliding window.
//
// Tokens that the window has passed stay until their blocks are needed, so that a sequence can be cut back as far as
// possible. A chosen cell may therefore still hold one: CellTables::vacate comes before its use.
class Placement {
public:
    explicit Placement(CellTables & tables);
    Placement(const Placement &) = delete;
    Placement & operator=(const Placement &) = delete;
    ~Placement();

    // For each of the micro-batches, a cell for each token; or nothing at all.
    std::vector<hooks::Cells> place(const llama_ubatch * ubatches, size_t count);

    // Cells in new blocks, for one sequence; or none at all.
    hooks::Cells place_apart(size_t count);

private:
    using Entry = std::pair<int32_t, uint32_t>; // (position, cell)

    // What a sequence holds in a sliding cache, less what this run has dropped.
    struct Trail {
        std::set<Entry>::const_iterator held;
        std::set<Entry>::const_iterator held_end;
        std::vector<Entry> placed;
        size_t dropped_of_placed = 0;
        int32_t last = -1;

        const Entry & oldest() const { return held != held_end ? *held : placed[dropped_of_placed]; }
        void drop_oldest() { held != held_end ? void(++held) : void(++dropped_of_placed); }
    };

    hooks::Cells place(const llama_ubatch & ubatch);
    std::optional<int32_t> take(Tail tail, int32_t owners);
    bool drop_passed_block();

    CellTables & tables_;
    Pool & pool_;
    std::map<int32_t, Trail> trails_; // empty unless the cache slides
    std::vector<int32_t> retained_;
    std::vector<int32_t> released_;
};

} // namespace ggml_paged
