#include "cpp/llama/cell_tables.h"

#include "cpp/common/error.h"
#include "cpp/common/stopwatch.h"

#include <ggml-paged-hooks.h>
#include <llama-batch.h>
#include <llama-kv-cells.h>
#include <llama-memory.h>

#include <algorithm>
#include <utility>

namespace ggml_paged {
namespace {

// (position, cell), the order of llama_kv_cells::seq_pos_get.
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

CellTables::CellTables(llama_memory_i & memory, llama_kv_cells & cells, int32_t blocks, int32_t block_size,
                       std::shared_ptr<const KvBlocks> content, bool shares)
    : Tables(blocks, block_size), memory_(memory), cells_(cells), content_(std::move(content)), shares_(shares),
      known_(LLAMA_MAX_SEQ), placed_tails_(LLAMA_MAX_SEQ) {}

void CellTables::gain(int32_t sequence, int32_t position, int32_t cell) {
    // seq_cp offers a sequence the cells that it already holds.
    if (pool_.references(cell) > 0 && cells_.seq_pos_get(sequence).count({position, cell}) > 0) {
        return;
    }
    KnownRuns & known = known_[sequence];
    if (!known.stale && (known.runs.empty() || last_of(known.runs.back()) < std::pair(position, cell))) {
        append(known.runs, position, cell);
    } else {
        known.stale = true;
    }
    pool_.retain(cell);
}

void CellTables::lose(int32_t sequence, int32_t cell) {
    KnownRuns & known = known_[sequence];
    if (known.stale || last_of(known.runs.back()).second != cell) {
        known.stale = true;
    } else if (--known.runs.back().length == 0) {
        known.runs.pop_back();
    }
    pool_.release(cell);
}

void CellTables::clear() {
    std::fill(known_.begin(), known_.end(), KnownRuns());
    pool_.clear();
}

std::vector<uint32_t> CellTables::place(const llama_ubatch & ubatch) {
    const Stopwatch stopwatch(planning_seconds);
    std::vector<uint32_t> placed;
    if (static_cast<int64_t>(ubatch.n_tokens) > pool_.slots() - pool_.used_slots()) {
        return placed;
    }
    placed.reserve(ubatch.n_tokens);
    for (uint32_t i = 0; i < ubatch.n_seqs_unq; ++i) {
        placed_tails_[ubatch.seq_id_unq[i]] = tail(ubatch.seq_id_unq[i]);
    }
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        const llama_seq_id * owners = ubatch.seq_id[i];
        const std::optional<int32_t> slot = pool_.place(placed_tails_[owners[0]], ubatch.n_seq_id[i]);
        if (!slot) {
            break;
        }
        placed.push_back(*slot);
        for (int32_t owner = 0; owner < ubatch.n_seq_id[i]; ++owner) {
            pool_.retain(*slot);
            placed_tails_[owners[owner]] = slot;
        }
    }
    for (size_t i = 0; i < placed.size(); ++i) {
        for (int32_t owner = 0; owner < ubatch.n_seq_id[i]; ++owner) {
            pool_.release(static_cast<int32_t>(placed[i]));
        }
    }
    placed.resize(placed.size() == ubatch.n_tokens ? placed.size() : 0);
    return placed;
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
    const auto & held = cells_.seq_pos_get(sequence);
    return held.empty() ? Tail() : static_cast<int32_t>(held.rbegin()->second);
}

void CellTables::runs(int32_t sequence, std::vector<ggml_paged_run> & out) const {
    KnownRuns & known = known_[sequence];
    if (known.stale) {
        known = {read_runs(cells_, sequence), false};
    }
    out.insert(out.end(), known.runs.begin(), known.runs.end());
}

// Through the whole memory, which may have sliding-window or recurrent layers beside these cells.
void CellTables::drop_after(int32_t sequence, int32_t length) {
    memory_.seq_rm(sequence, length > 0 ? length : -1, -1);
}

int32_t CellTables::whole_block(int32_t sequence, int32_t index) const {
    const int32_t block_size = pool_.block_size();
    const auto & held = cells_.seq_pos_get(sequence);
    auto entry = held.lower_bound({index * block_size, 0});
    const int32_t block = entry != held.end() ? static_cast<int32_t>(entry->second) / block_size : -1;
    for (int32_t i = 0; i < block_size; ++i, ++entry) {
        if (entry == held.end() ||
            *entry != std::pair(index * block_size + i, static_cast<uint32_t>(block * block_size + i))) {
            return -1;
        }
    }
    return block;
}

// A cached block's cells are empty.
void CellTables::take_cell(int32_t sequence, int32_t cell, int32_t token) {
    if (cells_.is_empty(cell)) {
        llama_kv_cell_ext extra;
        extra.tok = token;
        cells_.pos_set(cell, length(sequence));
        cells_.ext_set(cell, extra);
    }
    cells_.seq_add(cell, sequence);
}

void CellTables::attach(int32_t sequence, int32_t block, const int32_t * tokens) {
    for (int32_t i = 0; i < pool_.block_size(); ++i) {
        take_cell(sequence, block * pool_.block_size() + i, tokens[i]);
    }
}

// Runs could step over the rest of a shared block, but repeated forks would leave most blocks empty. So it is copied.
void CellTables::fork(int32_t parent, int32_t child, int32_t length) {
    const int32_t block_size = pool_.block_size();
    auto entry = cells_.seq_pos_get(parent).begin();
    for (int32_t i = 0; i < length / block_size * block_size; ++i, ++entry) {
        cells_.seq_add(entry->second, child);
    }
    if (length % block_size == 0) {
        return;
    }
    prefixes().make_room(1);
    if (const std::optional<int32_t> block = pool_.free_block()) {
        content_->copy(static_cast<int32_t>(entry->second) / block_size, *block);
        for (int32_t i = 0; i < length % block_size; ++i, ++entry) {
            take_cell(child, *block * block_size + i, cells_.ext_get(entry->second).tok);
        }
    }
}

void CellTables::check() const {
    for (int32_t sequence = 0; sequence < LLAMA_MAX_SEQ; ++sequence) {
        const KnownRuns & known = known_[sequence];
        const std::vector<ggml_paged_run> actual = read_runs(cells_, sequence);
        if (!known.stale && !std::equal(actual.begin(), actual.end(), known.runs.begin(), known.runs.end(), same_run)) {
            fail(GGML_PAGED_INTERNAL, "the runs kept for sequence ", sequence, " differ from its cells");
        }
    }
    Tables::check();
}

void hooks::cell_gains(CellTables & tables, int32_t sequence, int32_t position, uint32_t cell) {
    tables.gain(sequence, position, static_cast<int32_t>(cell));
}

void hooks::cell_loses(CellTables & tables, int32_t sequence, uint32_t cell) {
    tables.lose(sequence, static_cast<int32_t>(cell));
}

void hooks::cells_clear(CellTables & tables) {
    tables.clear();
}

std::vector<uint32_t> hooks::place(CellTables & tables, const llama_ubatch & ubatch) {
    return tables.place(ubatch);
}

} // namespace ggml_paged
