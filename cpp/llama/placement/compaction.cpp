// Implements the methods of CellTables that keep the running sequences at the start of the pool, and attention there.
//
// Some attention reads or converts every cell up to the last that it needs. Left alone, cached blocks and idle slots
// would push even a short chat to the end of the pool.
#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/options.h"

#include <algorithm>
#include <set>

namespace ggml_paged {
namespace {

template <typename Predicate>
std::vector<int32_t> first_blocks(int32_t begin, int32_t end, size_t most, const Predicate & is_wanted) {
    std::vector<int32_t> blocks;
    for (int32_t block = begin; block < end && blocks.size() < most; ++block) {
        if (is_wanted(block)) {
            blocks.push_back(block);
        }
    }
    return blocks;
}

} // namespace

uint32_t CellTables::cells_to_attend(const hooks::Cells & placed) const {
    std::set<int32_t> owners;
    for (const uint32_t cell : placed) {
        const std::vector<int32_t> own = owners_of(static_cast<int32_t>(cell));
        owners.insert(own.begin(), own.end());
    }
    int32_t end = 0;
    for (const int32_t sequence : owners) {
        for (const ggml_paged_run & run : current_runs(sequence)) {
            end = std::max(end, run.slot + run.length);
        }
    }
    return std::min<uint32_t>(round_up(end, cell_padding), cells_.size());
}

std::vector<bool> CellTables::blocks_held_by(const std::vector<int32_t> & sequences) const {
    std::vector<bool> held(pool_.blocks());
    for (const int32_t sequence : sequences) {
        for (const ggml_paged_run & run : current_runs(sequence)) {
            std::fill(held.begin() + run.slot / pool_.block_size(),
                      held.begin() + ceil_div(run.slot + run.length, pool_.block_size()), true);
        }
    }
    return held;
}

// A move that fails changes nothing, and only leaves attention slower.
void CellTables::compact(const std::vector<int32_t> & running, int64_t new_blocks) noexcept {
    if (stays_compact) {
        // Sparse attention spans the cells of every sequence, whether it runs or not.
        try_or_skip([&] { move_to_start(has_indexer() ? sequences() : running, new_blocks); });
    }
}

void CellTables::move_to_start(const std::vector<int32_t> & sequences, int64_t new_blocks) {
    std::vector<bool> held = blocks_held_by(sequences);
    const int32_t block_size = pool_.block_size();
    const int32_t usable = pool_.usable_blocks();
    const int64_t cells = (std::count(held.begin(), held.end(), true) + new_blocks) * block_size;
    const auto end =
        static_cast<int32_t>(std::min<int64_t>(round_up<int64_t>(cells, cell_padding) / block_size, usable));
    const auto is_held = [&](int32_t block) -> bool { return held[block]; };
    const auto is_free = [&](int32_t block) { return pool_.fill(block) == 0 && !pool_.is_pinned(block); };
    const auto is_in_the_way = [&](int32_t block) { return !is_held(block) && !is_free(block); };
    const bool has_room = static_cast<int64_t>(first_blocks(0, end, new_blocks, is_free).size()) == new_blocks;
    if (end == usable || (has_room && first_blocks(end, usable, 1, is_held).empty())) {
        return;
    }

    // Other blocks move out of the start, and the sequences' blocks into it. In a full pool the two take turns, through
    // a few free blocks.
    prefixes().evict_until_free(std::min(ceil_div(cell_padding, block_size), usable - end));
    for (bool has_moved = true; has_moved; held = blocks_held_by(sequences)) {
        const std::vector<int32_t> others = first_blocks(0, end, pool_.free_blocks(), is_in_the_way);
        has_moved = move_blocks(others, first_blocks(end, usable, others.size(), is_free));
        const std::vector<int32_t> own = first_blocks(end, usable, pool_.free_blocks(), is_held);
        has_moved |= move_blocks(own, first_blocks(0, end, own.size(), is_free));
    }
}

bool CellTables::move_blocks(const std::vector<int32_t> & sources, const std::vector<int32_t> & targets) {
    if (targets.empty() || !pool_.try_commit(targets.back() + 1)) {
        return false;
    }
    const int32_t block_size = pool_.block_size();
    std::vector<KvBlocks::Copy> copies;
    hooks::Cells filled;
    for (size_t i = 0; i < targets.size(); ++i) {
        for (int32_t cell = 0; cell < block_size; ++cell) {
            KvBlocks::add_copy(copies, sources[i] * block_size + cell, targets[i] * block_size + cell);
            filled.push_back(targets[i] * block_size + cell);
        }
    }
    purge_cells(filled);
    content_.copy(copies);
    for (const int32_t sequence : sequences()) {
        reassign(sequence, copies);
    }
    for (size_t i = 0; i < targets.size(); ++i) {
        prefixes().rebind(sources[i], targets[i]);
    }
    return true;
}

} // namespace ggml_paged
