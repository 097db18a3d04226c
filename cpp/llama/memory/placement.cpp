#include "cpp/llama/memory/placement.h"

#include "cpp/common/stopwatch.h"

#include <llama-batch.h>
#include <llama-impl.h>

#include <algorithm>
#include <numeric>

namespace ggml_paged {

Placement::Placement(CellTables & tables) : tables_(tables), pool_(tables.pool_) {
    if (!tables.sight().slides()) {
        return;
    }
    for (const int32_t sequence : tables.sequences()) {
        const std::set<Entry> & held = tables.cells().seq_pos_get(sequence);
        trails_[sequence] = {held.begin(), held.end(), {}, 0, held.rbegin()->first};
    }
}

Placement::~Placement() {
    for (const int32_t slot : released_) {
        pool_.retain(slot);
    }
    for (const int32_t slot : retained_) {
        pool_.release(slot);
    }
}

std::vector<hooks::Cells> Placement::place(const llama_ubatch * ubatches, size_t count) {
    for (const llama_ubatch * ubatch = ubatches; ubatch != ubatches + count; ++ubatch) {
        for (uint32_t i = 0; i < ubatch->n_seqs_unq; ++i) {
            const int32_t sequence = ubatch->seq_id_unq[i];
            if (tables_.missed_a_move(sequence)) {
                LLAMA_LOG_ERROR("ggml-paged: there was no room to move the positions of sequence %d: free some cells "
                                "and move them again, or remove the sequence\n",
                                sequence);
                return {};
            }
            tables_.placed_tails_[sequence] = tables_.tail(sequence);
        }
    }
    std::vector<hooks::Cells> placed;
    for (size_t i = 0; i < count; ++i) {
        if (placed.emplace_back(place(ubatches[i])).empty()) {
            return {};
        }
    }
    return placed;
}

hooks::Cells Placement::place(const llama_ubatch & ubatch) {
    hooks::Cells cells;
    cells.reserve(ubatch.n_tokens);
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        const std::optional<int32_t> slot = take(tables_.placed_tails_[ubatch.seq_id[i][0]], ubatch.n_seq_id[i]);
        if (!slot) {
            return {};
        }
        cells.push_back(*slot);
        for (int32_t owner = 0; owner < ubatch.n_seq_id[i]; ++owner) {
            tables_.placed_tails_[ubatch.seq_id[i][owner]] = slot;
        }
    }
    // Only now does the window move on: the first of these tokens needs what the last does not.
    for (uint32_t i = 0; tables_.sight().slides() && i < ubatch.n_tokens; ++i) {
        for (int32_t owner = 0; owner < ubatch.n_seq_id[i]; ++owner) {
            Trail & trail = trails_[ubatch.seq_id[i][owner]];
            trail.placed.emplace_back(ubatch.pos[i], cells[i]);
            trail.last = std::max(trail.last, ubatch.pos[i]);
        }
    }
    return cells;
}

hooks::Cells Placement::place_apart(size_t count) {
    hooks::Cells cells;
    for (Tail tail; cells.size() < count; cells.push_back(*tail)) {
        tail = take(tail, 1);
        if (!tail) {
            return {};
        }
    }
    return cells;
}

std::optional<int32_t> Placement::take(Tail tail, int32_t owners) {
    while (!pool_.can_extend(tail, owners) && pool_.free_blocks() == 0 && drop_passed_block()) {
    }
    const std::optional<int32_t> slot = pool_.place(tail, owners);
    for (int32_t owner = 0; slot && owner < owners; ++owner) {
        retained_.push_back(*slot);
        pool_.retain(*slot);
    }
    return slot;
}

// From the sequence that keeps the longest past.
bool Placement::drop_passed_block() {
    const auto can_drop = [&](const Trail & trail) {
        return tables_.sight().has_passed(trail.oldest().first, trail.last);
    };
    const auto span = [](const Trail & trail) { return trail.last - trail.oldest().first; };
    Trail * longest = nullptr;
    for (auto & [sequence, trail] : trails_) {
        if (can_drop(trail) && (longest == nullptr || span(trail) > span(*longest))) {
            longest = &trail;
        }
    }
    if (longest == nullptr) {
        return false;
    }
    const uint32_t block = longest->oldest().second / pool_.block_size();
    for (; can_drop(*longest) && longest->oldest().second / pool_.block_size() == block; longest->drop_oldest()) {
        pool_.release(released_.emplace_back(longest->oldest().second));
    }
    return true;
}

std::vector<hooks::Cells> hooks::place_batch(CellTables & tables, const std::vector<llama_ubatch> & ubatches) {
    const Stopwatch stopwatch(tables.planning_seconds);
    return Placement(tables).place(ubatches.data(), ubatches.size());
}

// A state lists its tokens in cell order, so only ascending cells give the same bytes when it is saved again.
hooks::Cells hooks::place_restored(CellTables & tables, const llama_ubatch & ubatch) {
    Cells cells = Placement(tables).place_apart(ubatch.n_tokens);
    std::sort(cells.begin(), cells.end());
    if (!tables.restores_in_position_order()) {
        return cells;
    }
    std::vector<uint32_t> by_position(cells.size());
    std::iota(by_position.begin(), by_position.end(), 0);
    std::sort(by_position.begin(), by_position.end(),
              [&](uint32_t a, uint32_t b) { return ubatch.pos[a] < ubatch.pos[b]; });
    Cells placed(cells.size());
    for (size_t i = 0; i < cells.size(); ++i) {
        placed[by_position[i]] = cells[i];
    }
    return placed;
}

} // namespace ggml_paged
