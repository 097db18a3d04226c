// What the ops that update a recurrent state in place share. llama.cpp finds each sequence's state through a table of
// the cache's rows, computes a new state, and copies that to the sequence's cell. Our ops write straight to the cell.
//
// A state that comes from another cell, after a fork or when cells are reordered, could be overwritten before it is
// read. So such states, and only those, are still gathered first.
#pragma once

#include "cpp/fused/node.h"

#include <ggml-cpp.h>

#include <algorithm>
#include <optional>

namespace ggml_paged {

// The cache has a row for each cell in each rollback slot: [slot][cell]. The batch's sequences have consecutive cells.
struct Cells {
    int32_t count;
    int32_t first;
    int32_t sequences;
    int32_t slots; // This many are written.

    // `index` counts the table's entries, which begin with the batch's sequences.
    bool stays(const ggml_tensor & table, int64_t index) const {
        return index < sequences && *element_of<int32_t>(table, index) % count == first + index;
    }

    // These return a sequence's old and new state, from its value number `at` on. `gathered` has a row for each entry.
    const float * old_state(const ggml_tensor & cache, const ggml_tensor & table, const float * gathered,
                            int64_t sequence, int64_t at) const {
        return stays(table, sequence) ? floats_at(cache, at, *element_of<int32_t>(table, sequence))
                                      : gathered + sequence * cache.ne[0] + at;
    }

    StateSlots new_state(const ggml_tensor & cache, int64_t sequence, int64_t at) const {
        return {{floats_at(cache, at, first + sequence), count * stride_of(cache, 1)}, slots};
    }
};

// Returns the number of rollback slots of a GATED_DELTA_NET or an SSM_SCAN, counting the present state's.
inline int32_t slots_of(const ggml_tensor & node) {
    return std::max(1, node.op_params[0]);
}

// The result of such a node is `values` [size][heads][tokens][sequences], and then the new states. This returns the CPY
// of those states, if nothing else reads them.
ggml_tensor * store_of(const GraphEditor & graph, const ggml_tensor & node, const ggml_tensor & values);

// Returns the cells of `cache` that this CPY writes, or nothing if it writes anything else.
std::optional<Cells> cells_of(const ggml_tensor & store, const ggml_tensor & cache, const ggml_tensor & node,
                              const ggml_tensor & values);

// Says which entries of a table to gather: those from `first_entry` on that do not stay in their cells. Entry i goes
// to row i of the result, and the rows begin `offset` floats into it.
struct Gather {
    Cells cells;
    int64_t first_entry;
    int64_t offset;
};

void replace_by_gather(GraphEditor & graph, ggml_tensor & node, ggml_tensor * cache, ggml_tensor * table,
                       const Gather & gather);

// Points the journal's copy of a table at the one cell of a batch with drafts.
inline void point_at_own_cell(DraftJournal::Entry & entry, int table) {
    entry.row = params_of<Cells>(entry.node).first;
    entry.sources[table].data = &entry.row;
}

// Calls run(first token, tokens, old state, new state) for a tile's known tokens, and then for any drafts, whose states
// go to scratch memory.
template <typename Run>
void run_known_then_drafts(int64_t tokens, int64_t drafts, const float * state, StateSlots new_state, const Run & run) {
    run(0, tokens - drafts, state, new_state);
    if (drafts > 0) {
        float scratch[max_state_columns * max_state_size];
        run(tokens - drafts, drafts, new_state.slots[0], StateSlots{{scratch, 0}, 1});
    }
}

// Returns how many columns of a head's state one task takes.
int64_t columns_of_a_tile(const ggml_tensor & values, int threads);

// Computes a small op on one sequence both with ggml and with our kernel. Versions of ggml have differed in how they
// pair heads, lay a state out and order the rollback slots.
class StateTrial {
public:
    // The trial has these sizes whatever the model has. It has two heads of keys.
    static constexpr int64_t size = fused_multiple;
    static constexpr int64_t heads = 4;

    explicit StateTrial(const ggml_tensor & node);

    int64_t tokens() const { return slots_of(node_) + 1; }

    // Returns a tensor whose values are fixed, and lie between -0.25 and 0.
    ggml_tensor * input(int64_t ne0, int64_t ne1 = 1, int64_t ne2 = 1);

    // Gives ggml's op these sources.
    void compute_theirs(std::initializer_list<ggml_tensor *> sources);

    // Runs our op with these sources, and returns true if it leaves the same values in `result` and in `cache`.
    bool agrees_with(std::initializer_list<ggml_tensor *> sources, ggml_custom_op_t compute,
                     const FusedKernels & kernels) const;

    ggml_tensor * state;  // [size][size][heads]
    ggml_tensor * cache;  // This has a copy of `state` in its first row.
    ggml_tensor * table;  // Its one entry is that row.
    ggml_tensor * result; // [size * heads][tokens]

private:
    const ggml_tensor & node_;
    ggml_context_ptr context_;
    ggml_tensor * theirs_;
};

} // namespace ggml_paged
