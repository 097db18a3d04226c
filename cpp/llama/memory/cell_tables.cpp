#include "cpp/llama/memory/cell_tables.h"

#include "cpp/common/error.h"
#include "cpp/versions/library.h"

#include <llama-context.h>
#include <llama-model.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace ggml_paged {
namespace {

// Returns the run's last token as (position, cell), the pair by which llama_kv_cells::seq_pos_get is sorted.
std::pair<int32_t, int32_t> last_of(const ggml_paged_run & run) {
    return {run.position + run.length - 1, run.slot + run.length - 1};
}

void append(std::vector<ggml_paged_run> & runs, int32_t position, int32_t cell) {
    if (!runs.empty() && last_of(runs.back()) == std::pair(position - 1, cell - 1)) {
        ++runs.back().length;
    } else {
        runs.push_back({cell, 1, position});
    }
}

bool same_run(const ggml_paged_run & a, const ggml_paged_run & b) {
    return a.slot == b.slot && a.length == b.length && a.position == b.position;
}

std::vector<ggml_paged_run> read_runs(const llama_kv_cells & cells, int32_t sequence) {
    std::vector<ggml_paged_run> runs;
    for (const auto & [position, cell] : cells.seq_pos_get(sequence)) {
        append(runs, position, static_cast<int32_t>(cell));
    }
    return runs;
}

} // namespace

CellTables::CellTables(llama_context & context, llama_kv_cells & cells, int32_t blocks, KvBlocks content,
                       Window attention_window, bool can_share)
    : Tables(blocks, content.block_size()), context_(context), cells_(cells), content_(std::move(content)),
      attention_window_(attention_window), can_share_(can_share), cached_runs_(LLAMA_MAX_SEQ),
      placed_tails_(LLAMA_MAX_SEQ), shift_failed_(LLAMA_MAX_SEQ) {}

void CellTables::on_cell_added(int32_t sequence, int32_t position, int32_t cell) {
    // seq_cp also adds a sequence to cells that the sequence already has.
    if (pool_.references(cell) > 0 && cells_.seq_pos_get(sequence).count({position, cell}) > 0) {
        return;
    }
    CachedRuns & cached = cached_runs_[sequence];
    if (!cached.stale && (cached.runs.empty() || last_of(cached.runs.back()) < std::pair(position, cell))) {
        append(cached.runs, position, cell);
    } else {
        cached.stale = true;
    }
    if (content_.has_coordinates()) {
        content_.coordinates(cell) = token_in(cell).coordinates();
    }
    has_cells_without_memory_ |= on_demand_ && !pool_.try_commit(cell / pool_.block_size() + 1);
    pool_.retain(cell);
}

void CellTables::on_cell_removed(int32_t sequence, int32_t cell) {
    auto & [runs, stale] = cached_runs_[sequence];
    if (!stale && last_of(runs.back()).second == cell) {
        if (--runs.back().length == 0) {
            runs.pop_back();
        }
    } else if (!stale && runs[0].slot == cell) {
        runs[0] = {cell + 1, runs[0].length - 1, runs[0].position + 1};
        if (runs[0].length == 0) {
            runs.erase(runs.begin());
        }
    } else {
        stale = true;
    }
    if (length(sequence) == 1) {
        shift_failed_[sequence] = false;
        unprotected_.erase(sequence);
    }
    pool_.release(cell);
}

// A clear may zero the KV, and the restore that may follow writes to any cell, so every cached block is forgotten.
void CellTables::on_cleared() {
    std::fill(cached_runs_.begin(), cached_runs_.end(), CachedRuns());
    std::fill(shift_failed_.begin(), shift_failed_.end(), false);
    unprotected_.clear();
    content_.discard_queued();
    has_cells_without_memory_ = false;
    pool_.clear();
    while (pool_.cached_blocks() > 0) {
        prefixes().forget(pool_.oldest_cached());
    }
}

// Choosing a block's first cell purges the whole block, so that the tokens that follow find the rest of the block free.
void CellTables::purge_cells(const hooks::Cells & chosen) {
    const uint32_t block_size = pool_.block_size();
    for (const uint32_t cell : chosen) {
        for (uint32_t i = 0; attention_window_.slides() && i < (cell % block_size == 0 ? block_size : 1); ++i) {
            remove_expired(cell + i);
        }
        // A restored cell belongs to no sequence if all its sequence ids were n_seq_max or more in the context that
        // saved it.
        if (!cells_.is_empty(cell) && pool_.references(static_cast<int32_t>(cell)) == 0) {
            cells_.rm(cell);
        }
    }
    if (indexer_ != nullptr) {
        indexer_->purge_cells(chosen);
    }
}

// Removes the cell from each sequence whose window it has left. The sequence's earlier cells go too, because
// llama.cpp's callers assume that a sequence has every position from seq_pos_min on.
void CellTables::remove_expired(uint32_t cell) {
    for (int32_t owner = 0; owner < LLAMA_MAX_SEQ && !cells_.is_empty(cell); ++owner) {
        if (cells_.seq_has(cell, owner) && has_expired(owner, cells_.pos_get(cell), cells_.seq_pos_max(owner))) {
            while (cells_.seq_has(cell, owner)) {
                cells_.seq_rm(cells_.seq_pos_get(owner).begin()->second, owner);
            }
        }
    }
}

bool CellTables::has_expired(int32_t sequence, int32_t position, int32_t last) const {
    const auto rollback = rollback_positions_.find(sequence);
    const int32_t kept = rollback != rollback_positions_.end() ? std::min(last, rollback->second) : last;
    return attention_window_.has_expired(position, kept);
}

bool CellTables::has_whole_window(int32_t sequence) const {
    return cells_.seq_pos_min(sequence) <= attention_window_.first_needed(cells_.seq_pos_max(sequence) + 1);
}

void CellTables::move_cells(int32_t sequence, const hooks::Cells & sources, const hooks::Cells & targets) {
    std::vector<KvBlocks::Copy> copies;
    for (size_t i = 0; i < sources.size(); ++i) {
        if (cells_.seq_has(sources[i], sequence)) {
            KvBlocks::add_copy(copies, static_cast<int32_t>(sources[i]), static_cast<int32_t>(targets[i]));
        }
    }
    if (!copies.empty()) {
        content_.copy(copies);
    }
    reassign(sequence, copies);
}

// Moves the sequence from the source of each copy to its target. Another sequence may have moved there already.
void CellTables::reassign(int32_t sequence, const std::vector<KvBlocks::Copy> & copies) {
    for (const KvBlocks::Copy & copy : copies) {
        for (int32_t from = copy.from, to = copy.to; from < copy.from + copy.cells; ++from, ++to) {
            if (!cells_.seq_has(from, sequence)) {
                continue;
            }
            mark_stale(sequence, cells_.pos_get(from));
            if (cells_.is_empty(to)) {
                cells_.pos_set(to, cells_.pos_get(from));
                cells_.ext_set(to, cells_.ext_get(from));
                cells_.shift[to] = cells_.shift[from]; // The keys may still await a K-shift.
            }
            cells_.seq_add(to, sequence);
            cells_.seq_rm(from, sequence);
        }
    }
    if (indexer_ != nullptr) {
        indexer_->reassign(sequence, copies);
    }
}

void CellTables::remove_cells(int32_t sequence, const hooks::Cells & removed) {
    for (const uint32_t cell : removed) {
        if (cells_.seq_has(cell, sequence)) {
            mark_stale(sequence, cells_.pos_get(cell));
            cells_.seq_rm(cell, sequence);
        }
    }
    if (indexer_ != nullptr) {
        indexer_->remove_cells(sequence, removed);
    }
}

void CellTables::unshare_tail(int32_t sequence) {
    const int32_t count = length(sequence) % pool_.block_size();
    if (count == 0 || pool_.can_extend(tail(sequence))) {
        return;
    }
    prefixes().evict_until_free(1);
    if (const std::optional<int32_t> block = pool_.free_block()) {
        hooks::Cells targets(count);
        std::iota(targets.begin(), targets.end(), *block * pool_.block_size());
        move_cells(sequence, cells_of(sequence, length(sequence) - count, count), targets);
    }
}

std::vector<int32_t> CellTables::sequences() const {
    std::vector<int32_t> ids;
    for (int32_t sequence = 0; sequence < LLAMA_MAX_SEQ; ++sequence) {
        if (length(sequence) > 0) {
            ids.push_back(sequence);
        }
    }
    return ids;
}

int32_t CellTables::length(int32_t sequence) const {
    return static_cast<int32_t>(cells_.seq_pos_get(sequence).size());
}

Tail CellTables::tail(int32_t sequence) const {
    const auto & entries = cells_.seq_pos_get(sequence);
    if (entries.empty()) {
        return std::nullopt;
    }
    const bool ends_with_image = entries.size() > 1 && std::next(entries.rbegin())->first == entries.rbegin()->first;
    return ends_with_image ? cells_of(sequence, length(sequence) - 1, 1)[0] : entries.rbegin()->second;
}

const std::vector<ggml_paged_run> & CellTables::current_runs(int32_t sequence) const {
    CachedRuns & cached = cached_runs_[sequence];
    if (cached.stale) {
        cached = {read_runs(cells_, sequence), false};
    }
    return cached.runs;
}

void CellTables::runs(int32_t sequence, std::vector<ggml_paged_run> & out) const {
    const std::vector<ggml_paged_run> & current = current_runs(sequence);
    out.insert(out.end(), current.begin(), current.end());
}

// The tokens are removed from the context's whole memory, which may also have sliding-window or recurrent layers.
void CellTables::drop_after(int32_t sequence, int32_t length) {
    context_.get_memory()->seq_rm(sequence, length > 0 ? position_after(sequence, length) : -1, -1);
}

// Without M-RoPE a token's position must equal its index, so a sequence with a gap has no whole block after the gap.
int32_t CellTables::whole_block(int32_t sequence, int32_t index) const {
    const int32_t block_size = pool_.block_size();
    const hooks::Cells cells = cells_of(sequence, index * block_size, block_size);
    if (cells.size() < static_cast<size_t>(block_size) || cells[0] % block_size != 0) {
        return -1;
    }
    for (int32_t i = 0; i < block_size; ++i) {
        if (cells[i] != cells[0] + i ||
            (!content_.has_coordinates() && cells_.pos_get(cells[i]) != index * block_size + i)) {
            return -1;
        }
    }
    return static_cast<int32_t>(cells[0]) / block_size;
}

// llama.cpp sees the cells of a cached block as empty, so each cell's position and token id are written again.
void CellTables::attach(int32_t sequence, int32_t block, const int32_t * tokens) {
    const int32_t embedding_id = by_version::embedding_id(context_.get_model().hparams, by_version::best);
    for (int32_t i = 0; i < pool_.block_size(); ++i) {
        const int32_t cell = block * pool_.block_size() + i;
        const auto [position, row, column] =
            content_.has_coordinates() ? content_.coordinates(cell) : KvBlocks::Coordinates{length(sequence), 0, 0};
        add_cell(sequence, cell, {position, row, column, tokens[i] >= 0 ? tokens[i] : embedding_id});
    }
}

std::vector<int32_t> CellTables::holders(int32_t block) const {
    return block >= 0 ? owners_of((block + 1) * pool_.block_size() - 1) : std::vector<int32_t>();
}

// The child shares the parent's full blocks, and gets a copy of a partial last block. The child could share that block
// too and continue in a new one, but repeated forks would then leave most blocks nearly empty.
void CellTables::fork(int32_t parent, int32_t child, int32_t length) {
    const int32_t block_size = pool_.block_size();
    const hooks::Cells cells = cells_of(parent, 0, length);
    const int32_t shared = length / block_size * block_size;
    for (int32_t i = 0; i < shared; ++i) {
        add_cell(child, cells[i], token_in(cells[i]));
    }
    if (shared == length) {
        return;
    }
    prefixes().evict_until_free(1);
    if (const std::optional<int32_t> block = pool_.free_block()) {
        std::vector<KvBlocks::Copy> copies;
        for (int32_t i = shared; i < length; ++i) {
            KvBlocks::add_copy(copies, static_cast<int32_t>(cells[i]), *block * block_size + i - shared);
        }
        content_.copy(copies);
        for (int32_t i = shared; i < length; ++i) {
            add_cell(child, *block * block_size + i - shared, token_in(cells[i]));
        }
    }
}

void CellTables::check() const {
    for (int32_t sequence = 0; sequence < LLAMA_MAX_SEQ; ++sequence) {
        const CachedRuns & cached = cached_runs_[sequence];
        const std::vector<ggml_paged_run> actual = read_runs(cells_, sequence);
        if (!cached.stale &&
            !std::equal(actual.begin(), actual.end(), cached.runs.begin(), cached.runs.end(), same_run)) {
            fail(GGML_PAGED_INTERNAL, "the runs kept for sequence ", sequence, " differ from its cells");
        }
    }
    Tables::check();
    if (indexer_ != nullptr) {
        check_indexer();
    }
}

void hooks::cell_gains(CellTables & tables, int32_t sequence, int32_t position, uint32_t cell) {
    tables.on_cell_added(sequence, position, static_cast<int32_t>(cell));
}

void hooks::cell_loses(CellTables & tables, int32_t sequence, uint32_t cell) {
    tables.on_cell_removed(sequence, static_cast<int32_t>(cell));
}

void hooks::cells_clear(CellTables & tables) {
    tables.on_cleared();
}

void hooks::purge_cells(CellTables & tables, const Cells & cells) {
    tables.purge_cells(cells);
}

} // namespace ggml_paged
