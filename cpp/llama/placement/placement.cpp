#include "cpp/llama/placement/placement.h"

#include "cpp/common/stopwatch.h"

#include <llama-batch.h>
#include <llama-impl.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace ggml_paged {

Placement::Placement(CellTables & tables) : tables_(tables), pool_(tables.pool_) {
    if (!tables.attention_window().slides()) {
        return;
    }
    tables.rollback_positions_.clear();
    for (const int32_t sequence : tables.sequences()) {
        const std::set<Entry> & entries = tables.cells().seq_pos_get(sequence);
        window_tokens_[sequence] = {entries.begin(), entries.end(), {}, 0, entries.rbegin()->first};
    }
}

Placement::~Placement() {
    for (const int32_t cell : released_) {
        pool_.retain(cell);
    }
    for (const int32_t cell : retained_) {
        pool_.release(cell);
    }
}

std::vector<hooks::Cells> Placement::place(const llama_ubatch * ubatches, size_t count) {
    for (const llama_ubatch * ubatch = ubatches; ubatch != ubatches + count; ++ubatch) {
        for (uint32_t i = 0; i < ubatch->n_seqs_unq; ++i) {
            const int32_t sequence = ubatch->seq_id_unq[i];
            if (!can_extend(sequence)) {
                return {};
            }
            tables_.placed_tails_[sequence] = tables_.tail(sequence);
        }
    }
    if (count > 1 && tables_.attention_window().slides()) {
        find_rollback_positions(ubatches, count);
    }
    std::vector<hooks::Cells> placed;
    for (size_t i = 0; i < count; ++i) {
        if (placed.emplace_back(place(ubatches[i])).empty()) {
            return {};
        }
    }
    return placed;
}

// The tokens after a sequence's first output may be drafts. If they are rejected the window moves back, so a later
// micro-batch must not take the cells that only those drafts have pushed out of the window.
void Placement::find_rollback_positions(const llama_ubatch * ubatches, size_t count) {
    for (const llama_ubatch * ubatch = ubatches; ubatch != ubatches + count; ++ubatch) {
        for (uint32_t i = 0; i < ubatch->n_tokens; ++i) {
            if (ubatch->output[i] != 0) {
                tables_.rollback_positions_.emplace(ubatch->seq_id[i][0], ubatch->pos[i]);
            }
        }
    }
}

// Returns false, and logs the cause, if the sequence's next token would attend to keys that are wrong or missing.
bool Placement::can_extend(int32_t sequence) {
    if (tables_.shift_failed(sequence)) {
        LLAMA_LOG_ERROR("ggml-paged: too few cells were free to shift the positions of sequence %d: free some cells "
                        "and shift them again, or remove the sequence\n",
                        sequence);
        return false;
    }
    if (tables_.unprotected_.count(sequence) > 0 && !tables_.has_whole_window(sequence)) {
        LLAMA_LOG_ERROR("ggml-paged: sequence %d was rolled back to keys that its sliding window's cache had no room "
                        "to keep: compute it again, and use smaller batches or --swa-full\n",
                        sequence);
        return false;
    }
    tables_.unprotected_.erase(sequence);
    return true;
}

hooks::Cells Placement::place(const llama_ubatch & ubatch) {
    hooks::Cells cells;
    cells.reserve(ubatch.n_tokens);
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        const std::optional<int32_t> cell =
            allocate_cell(tables_.placed_tails_[ubatch.seq_id[i][0]], ubatch.n_seq_id[i]);
        if (!cell) {
            return {};
        }
        cells.push_back(*cell);
        for (int32_t owner = 0; owner < ubatch.n_seq_id[i]; ++owner) {
            tables_.placed_tails_[ubatch.seq_id[i][owner]] = cell;
        }
    }
    // The window advances only after the whole micro-batch is placed, because the micro-batch's first token attends to
    // keys that its last token does not.
    for (uint32_t i = 0; tables_.attention_window().slides() && i < ubatch.n_tokens; ++i) {
        for (int32_t owner = 0; owner < ubatch.n_seq_id[i]; ++owner) {
            WindowTokens & tokens = window_tokens_[ubatch.seq_id[i][owner]];
            tokens.placed.emplace_back(ubatch.pos[i], cells[i]);
            tokens.last = std::max(tokens.last, ubatch.pos[i]);
        }
    }
    return cells;
}

hooks::Cells Placement::place_in_new_blocks(size_t count) {
    hooks::Cells cells;
    for (Tail tail; cells.size() < count; cells.push_back(*tail)) {
        tail = allocate_cell(tail, 1);
        if (!tail) {
            return {};
        }
    }
    return cells;
}

std::optional<int32_t> Placement::allocate_cell(Tail tail, int32_t owners) {
    while (!pool_.can_extend(tail, owners) && pool_.free_blocks() == 0 && release_expired_block()) {
    }
    const std::optional<int32_t> cell = pool_.place(tail, owners);
    if (!cell && !tables_.rollback_positions_.empty()) {
        // Give up the keys kept for a rollback, since the outputs may only score a prompt, and that fits stock's cache.
        // llama-server never gets here with drafts, because its planner keeps those steps small enough.
        for (const auto & [sequence, position] : std::exchange(tables_.rollback_positions_, {})) {
            tables_.unprotected_.insert(sequence);
        }
        return allocate_cell(tail, owners);
    }
    for (int32_t owner = 0; cell && owner < owners; ++owner) {
        retained_.push_back(*cell);
        pool_.retain(*cell);
    }
    return cell;
}

// Of the sequences that have expired tokens, takes the one that spans the most positions, and releases the expired
// tokens in its oldest block. Returns false if no token has expired.
bool Placement::release_expired_block() {
    const auto has_expired_token = [&](int32_t sequence, const WindowTokens & tokens) {
        return tables_.has_expired(sequence, tokens.oldest().first, tokens.last);
    };
    const auto span = [](const WindowTokens & tokens) { return tokens.last - tokens.oldest().first; };
    WindowTokens * longest = nullptr;
    int32_t its_sequence = -1;
    for (auto & [sequence, tokens] : window_tokens_) {
        if (has_expired_token(sequence, tokens) && (longest == nullptr || span(tokens) > span(*longest))) {
            longest = &tokens;
            its_sequence = sequence;
        }
    }
    if (longest == nullptr) {
        return false;
    }
    const uint32_t block = longest->oldest().second / pool_.block_size();
    for (; has_expired_token(its_sequence, *longest) && longest->oldest().second / pool_.block_size() == block;
         longest->drop_oldest()) {
        pool_.release(released_.emplace_back(longest->oldest().second));
    }
    return true;
}

// llama.cpp places a batch in both of a sparse model's caches before it writes to either. The same dry run therefore
// gives the indexer the same cells.
std::vector<hooks::Cells> hooks::place_batch(CellTables & tables, const std::vector<llama_ubatch> & ubatches) {
    if (tables.attention_tables() != nullptr) {
        return place_batch(*tables.attention_tables(), ubatches);
    }
    const Stopwatch stopwatch(tables.planning_seconds);
    if (!tables.prepare_for_tokens()) {
        return {};
    }
    return Placement(tables).place(ubatches.data(), ubatches.size());
}

namespace {

// The cells are sorted because a saved state lists its tokens in cell order, and saving a restored sequence again must
// give the same bytes.
hooks::Cells choose_restored(CellTables & tables, const llama_ubatch & ubatch) {
    if (!tables.prepare_for_tokens()) {
        return {};
    }
    hooks::Cells cells = Placement(tables).place_in_new_blocks(ubatch.n_tokens);
    std::sort(cells.begin(), cells.end());
    if (!tables.restores_in_position_order()) {
        return cells;
    }
    std::vector<uint32_t> by_position(cells.size());
    std::iota(by_position.begin(), by_position.end(), 0);
    const auto coordinates = [&](uint32_t i) {
        const uint32_t plane = tables.content().has_coordinates() ? ubatch.n_tokens : 0;
        return KvBlocks::Coordinates{ubatch.pos[i], ubatch.pos[plane + i], ubatch.pos[2 * plane + i]};
    };
    std::sort(by_position.begin(), by_position.end(),
              [&](uint32_t a, uint32_t b) { return coordinates(a) < coordinates(b); });
    hooks::Cells placed(cells.size());
    for (size_t i = 0; i < cells.size(); ++i) {
        placed[by_position[i]] = cells[i];
    }
    return placed;
}

// Returns the cells that the attention cache has just restored, or none if the indexer's state is of other tokens.
hooks::Cells follow_restored(CellTables & attention, const llama_ubatch & ubatch) {
    const hooks::Cells cells = std::exchange(attention.restored_cells[ubatch.seq_id_unq[0]], {});
    const auto is_at = [&](uint32_t cell, llama_pos position) {
        return attention.cells().seq_has(cell, ubatch.seq_id_unq[0]) && attention.cells().pos_get(cell) == position;
    };
    return std::equal(cells.begin(), cells.end(), ubatch.pos, ubatch.pos + ubatch.n_tokens, is_at) ? cells
                                                                                                   : hooks::Cells();
}

} // namespace

hooks::Cells hooks::place_restored(CellTables & tables, const llama_ubatch & ubatch) {
    if (tables.attention_tables() != nullptr) {
        return follow_restored(*tables.attention_tables(), ubatch);
    }
    Cells cells = choose_restored(tables, ubatch);
    if (tables.has_indexer()) {
        tables.restored_cells[ubatch.seq_id_unq[0]] = cells;
    }
    return cells;
}

} // namespace ggml_paged
