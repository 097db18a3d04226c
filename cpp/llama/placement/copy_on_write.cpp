// Implements copy-on-write for position shifts. seq_add and seq_div change a cell's position for all the sequences that
// share the cell, so the shifted sequence first gets its own copy of its shared cells.
#include "cpp/llama/memory/snapshot_io.h"
#include "cpp/llama/placement/placement.h"

#include <llama-impl.h>

#include <algorithm>

namespace ggml_paged {
namespace {

// Describes a shift of the positions in [begin, end). Positions before `first_kept` will fall below zero, and llama.cpp
// will drop them.
struct Shift {
    int32_t sequence;
    int32_t begin;
    int32_t end;
    int64_t first_kept;
};

// Describes what must happen in one KV cache before a shift.
struct CopyPlan {
    CellTables * tables;
    hooks::Cells own;     // These cells are not shared, and are shifted in place.
    hooks::Cells dropped; // These cells are shared, but the shift drops them, so they need no copy.
    hooks::Cells sources; // These cells are shared, and must be copied.
    hooks::Cells targets; // These cells take the copies. The list is empty if too few cells are free.
};

CopyPlan plan_copies(CellTables & tables, const Shift & shift) {
    CopyPlan plan{&tables, {}, {}, {}, {}};
    const auto & entries = tables.cells().seq_pos_get(shift.sequence);
    for (auto entry = entries.lower_bound({shift.begin, 0}); entry != entries.end() && entry->first < shift.end;
         ++entry) {
        const auto [position, cell] = *entry;
        const bool is_shared = tables.pool().references(static_cast<int32_t>(cell)) > 1;
        if (!is_shared) {
            plan.own.push_back(cell);
        } else if (position < shift.first_kept) {
            plan.dropped.push_back(cell);
        } else {
            plan.sources.push_back(cell);
        }
    }
    plan.targets = Placement(tables).place_in_new_blocks(plan.sources.size());
    return plan;
}

void apply_plan(const CopyPlan & plan, int32_t sequence) {
    CellTables & tables = *plan.tables;
    // A block whose keys are shifted no longer matches its prefix.
    for (const uint32_t cell : plan.own) {
        tables.prefixes().forget(static_cast<int32_t>(cell) / tables.pool().block_size());
    }
    tables.purge_cells(plan.targets);
    tables.remove_cells(sequence, plan.dropped);
    tables.move_cells(sequence, plan.sources, plan.targets);
}

// Copies a hybrid's recurrent state if it is shared, since a shift would move it for all. Returns false on failure.
bool unshare_state(llama_memory_i & memory, int32_t sequence, const CellTables & tables) {
    llama_memory_recurrent * recurrent = recurrent_memory_of(memory);
    const int32_t cell = recurrent != nullptr && static_cast<uint32_t>(sequence) < recurrent->size
                             ? recurrent->cells[sequence].tail
                             : -1;
    if (cell < 0 || recurrent->cells[cell].seq_id.size() < 2) {
        return true;
    }
    tables.synchronize();
    return try_or_skip([&] { copy_state(*recurrent, sequence, sequence); });
}

// Makes the copies in all of the memory's KV caches, or in none. Returns false if any cache has too few free cells.
bool unshare(llama_memory_i * memory, Shift shift) {
    if (memory == nullptr || shift.sequence < 0 || shift.sequence >= LLAMA_MAX_SEQ) {
        return true; // llama.cpp's own code deals with these arguments.
    }
    shift.end = shift.end < 0 ? INT32_MAX : shift.end;
    std::vector<CopyPlan> plans;
    for (const llama_kv_cache * cache : caches_of(*memory)) {
        CellTables * tables = ggml_paged_cache_access::cells(*cache).paged.get();
        if (tables != nullptr && !ggml_paged_cache_access::borrows_cells(*cache)) {
            plans.push_back(plan_copies(*tables, shift));
        }
    }
    const auto too_full = std::find_if(plans.begin(), plans.end(),
                                       [](const CopyPlan & plan) { return plan.targets.size() < plan.sources.size(); });
    for (const CopyPlan & plan : plans) {
        plan.tables->set_shift_failed(shift.sequence, too_full != plans.end());
    }
    if (too_full != plans.end()) {
        const Pool & pool = too_full->tables->pool();
        LLAMA_LOG_ERROR(
            "ggml-paged: to shift its positions, sequence %d needs its own copy of %zu shared cells, but %d "
            "are free; nothing was shifted\n",
            shift.sequence, too_full->sources.size(), pool.cells() - pool.used_cells());
        return false;
    }
    if (!plans.empty() && !unshare_state(*memory, shift.sequence, *plans[0].tables)) {
        LLAMA_LOG_ERROR("ggml-paged: sequence %d got no copy of its shared state; nothing was shifted\n",
                        shift.sequence);
        plans[0].tables->set_shift_failed(shift.sequence, true);
        return false;
    }
    for (const CopyPlan & plan : plans) {
        apply_plan(plan, shift.sequence);
    }
    return true;
}

} // namespace

bool hooks::before_seq_add(llama_memory_i * memory, int32_t sequence, int32_t begin, int32_t end, int32_t delta) {
    return delta == 0 || unshare(memory, {sequence, begin, end, -int64_t{delta}});
}

bool hooks::before_seq_div(llama_memory_i * memory, int32_t sequence, int32_t begin, int32_t end, int divisor) {
    return divisor == 1 || unshare(memory, {sequence, begin, end, 0});
}

} // namespace ggml_paged
