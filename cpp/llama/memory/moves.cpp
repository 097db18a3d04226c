// seq_add and seq_div change a cell for all its owners, so a sequence first gets its own copy of what it shares.
#include "cpp/llama/memory/placement.h"

#include <llama-impl.h>

#include <algorithm>

namespace ggml_paged {
namespace {

// The positions from `begin` to before `end`. Those before `first_kept` will fall below zero, and so be dropped.
struct Move {
    int32_t sequence;
    int32_t begin;
    int32_t end;
    int64_t first_kept;
};

// What a move needs of one cache.
struct Unsharing {
    CellTables * tables;
    hooks::Cells own;
    hooks::Cells dropped; // shared, and not worth a copy
    hooks::Cells sources;
    hooks::Cells targets;
};

Unsharing plan(CellTables & tables, const Move & move) {
    Unsharing work{&tables, {}, {}, {}, {}};
    const auto & held = tables.cells().seq_pos_get(move.sequence);
    for (auto entry = held.lower_bound({move.begin, 0}); entry != held.end() && entry->first < move.end; ++entry) {
        const auto [position, cell] = *entry;
        const bool is_shared = tables.pool().references(static_cast<int32_t>(cell)) > 1;
        (!is_shared ? work.own : position < move.first_kept ? work.dropped : work.sources).push_back(cell);
    }
    work.targets = Placement(tables).place_apart(work.sources.size());
    return work;
}

void carry_out(const Unsharing & work, int32_t sequence) {
    CellTables & tables = *work.tables;
    for (const uint32_t cell : work.own) {
        tables.prefixes().forget(static_cast<int32_t>(cell) / tables.pool().block_size());
    }
    tables.vacate(work.targets);
    tables.drop(sequence, work.dropped);
    tables.rehouse(sequence, work.sources, work.targets);
}

// In all of the memory's caches, or in none.
bool unshare(llama_memory_i * memory, Move move) {
    if (memory == nullptr || move.sequence < 0 || move.sequence >= LLAMA_MAX_SEQ) {
        return true; // stock's to answer
    }
    move.end = move.end < 0 ? INT32_MAX : move.end;
    std::vector<Unsharing> works;
    for (const llama_kv_cache * cache : caches_of(*memory)) {
        CellTables * tables = ggml_paged_cache_access::cells(*cache).paged.get();
        if (tables != nullptr && !ggml_paged_cache_access::borrows_cells(*cache)) {
            works.push_back(plan(*tables, move));
        }
    }
    const auto cramped = std::find_if(works.begin(), works.end(),
                                      [](const Unsharing & work) { return work.targets.size() < work.sources.size(); });
    for (const Unsharing & work : works) {
        work.tables->set_missed_a_move(move.sequence, cramped != works.end());
    }
    if (cramped != works.end()) {
        const Pool & pool = cramped->tables->pool();
        LLAMA_LOG_ERROR("ggml-paged: to move its positions, sequence %d needs its own copy of %zu shared cells, but %d "
                        "are free; nothing was moved\n",
                        move.sequence, cramped->sources.size(), pool.cells() - pool.used_cells());
        return false;
    }
    for (const Unsharing & work : works) {
        carry_out(work, move.sequence);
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
