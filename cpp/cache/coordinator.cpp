#include "cpp/cache/coordinator.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {
namespace {

using Location = PrefixCache::Location;

// Says where each group has the first blocks of one prefix.
class Locations {
public:
    Locations(const std::vector<Tables *> & groups, const Prefix & prefix, int32_t max_blocks)
        : groups_(groups), blocks_(max_blocks) {
        for (const Tables * group : groups) {
            by_group_.push_back(group->prefixes().locate(prefix, blocks_));
            blocks_ = static_cast<int32_t>(by_group_.back().size());
        }
    }

    // No more blocks than this can be reused.
    int32_t blocks() const { return blocks_; }

    // Under a sliding window, a group that can resume after a longer prefix may not after a shorter one.
    bool can_resume(int32_t blocks) const {
        for (size_t i = 0; i < groups_.size(); ++i) {
            if (!groups_[i]->prefixes().can_resume(by_group_[i], blocks)) {
                return false;
            }
        }
        return true;
    }

    // Returns how many of the first `blocks` some sequence holds, in the group where they are fewest.
    int64_t in_use(int32_t blocks) const {
        int64_t fewest = blocks;
        for (const std::vector<Location> & locations : by_group_) {
            fewest =
                std::min<int64_t>(fewest, std::count(locations.begin(), locations.begin() + blocks, Location::in_use));
        }
        return fewest;
    }

    // Returns how many blocks there are up to the last one that a sequence holds in the first group.
    int32_t through_last_in_use() const {
        int32_t blocks = by_group_.empty() ? 0 : blocks_;
        while (blocks > 0 && by_group_[0][blocks - 1] != Location::in_use) {
            --blocks;
        }
        return blocks;
    }

private:
    const std::vector<Tables *> & groups_;
    std::vector<std::vector<Location>> by_group_;
    int32_t blocks_;
};

} // namespace

Coordinator::Coordinator(PrefixCache & index, std::vector<Tables *> groups, int32_t max_blocks)
    : index_(index), groups_(std::move(groups)), indexes_{&index}, max_blocks_(max_blocks) {
    for (Tables * group : groups_) {
        if (&group->prefixes() != &index) {
            indexes_.push_back(&group->prefixes());
        }
    }
}

Coordinator::Coordinator(Tables & tables)
    : Coordinator(tables.prefixes(), std::vector<Tables *>(tables.can_share() ? 1 : 0, &tables),
                  tables.pool().blocks()) {}

int64_t Coordinator::blocks_of(int32_t tokens) const {
    return std::min<int64_t>(ceil_div<int64_t>(tokens, block_size()), max_blocks_);
}

int32_t Coordinator::length(int32_t sequence) const {
    if (!groups_.empty()) {
        return groups_[0]->length(sequence);
    }
    return static_cast<size_t>(sequence) < lengths_.size() ? lengths_[sequence] : 0;
}

// Sequences that share cells are each counted in full, because a snapshot or a shift would give each its own.
void Coordinator::set_length(int32_t sequence, int32_t tokens) {
    if (groups_.empty()) {
        lengths_.resize(std::max<size_t>(lengths_.size(), sequence + 1));
        counted_blocks_ += blocks_of(tokens) - blocks_of(std::exchange(lengths_[sequence], tokens));
    }
}

int64_t Coordinator::available_blocks() const {
    int64_t fewest = max_blocks_ - counted_blocks_;
    for (const Tables * group : groups_) {
        fewest = std::min<int64_t>(fewest, group->pool().available_blocks());
    }
    return fewest;
}

int64_t Coordinator::blocks_to_append(int32_t sequence, int32_t tokens) const {
    int64_t most = groups_.empty() ? blocks_of(length(sequence) + tokens) - blocks_of(length(sequence)) : 0;
    for (const Tables * group : groups_) {
        most = std::max(most, group->pool().blocks_to_append(group->tail(sequence), tokens));
    }
    return most;
}

int64_t Coordinator::most_blocks_held(int32_t tokens, int32_t chunk) const {
    return slides() ? groups_[0]->most_blocks_held(tokens, chunk) : blocks_of(tokens);
}

void Coordinator::commit_free_blocks(int64_t blocks) noexcept {
    for (Tables * group : groups_) {
        group->commit_free_blocks(blocks);
    }
}

void Coordinator::undo_shrink() noexcept {
    for (Tables * group : groups_) {
        group->undo_shrink();
    }
}

int64_t Coordinator::blocks_without_memory() const {
    int64_t blocks = 0;
    for (const Tables * group : groups_) {
        blocks += group->pool().blocks() - group->pool().usable_blocks();
    }
    return blocks;
}

Hit Coordinator::find(const Prefix & prefix, int32_t max_tokens) const {
    if (keeps_whole_sequences()) {
        return find_whole_sequence(prefix, max_tokens);
    }
    const Locations locations(groups_, prefix, max_tokens / block_size());
    int32_t blocks = locations.blocks();
    while (!locations.can_resume(blocks) || prefix.splits_input(blocks * block_size())) {
        --blocks;
    }
    Hit hit;
    hit.tokens_in_blocks = groups_.empty() ? max_tokens : blocks * block_size();
    if (has_state()) {
        hit.branch_point =
            std::max(groups_.empty() ? 0 : blocks, index_.known_blocks(prefix, max_tokens / block_size())) *
            block_size();
    } else {
        hit.tokens = blocks * block_size();
    }
    if (has_state() || (snapshots() != nullptr && !prefix.inputs.empty())) {
        const int32_t max_length = std::min(max_tokens, (locations.blocks() + 1) * block_size() - 1);
        const int32_t length = snapshots()->longest(
            prefix, max_length, [&](int32_t tokens) { return locations.can_resume(tokens / block_size()); });
        hit.needs_snapshot = length > hit.tokens;
        hit.tokens = std::max(hit.tokens, length);
    }
    hit.blocks = blocks_of(prefix.length()) - (groups_.empty() ? 0 : locations.in_use(hit.tokens / block_size()));
    if (has_state()) {
        consider_holders(prefix, locations.through_last_in_use(), hit);
    }
    return hit;
}

// A snapshot needs room for all its tokens until it is cut back.
Hit Coordinator::find_whole_sequence(const Prefix & prefix, int32_t max_tokens) const {
    const SequenceSnapshots::Match match = index_.sequence_snapshots()->find(prefix, max_tokens);
    Hit hit{match.tokens, blocks_of(std::max(prefix.length(), match.length)), std::nullopt};
    hit.branch_point = has_state() ? std::min(index_.sequence_snapshots()->known_tokens(prefix), max_tokens) : 0;
    hit.tokens_in_blocks = has_state() ? max_tokens : 0;
    return hit;
}

// A sequence that holds one of the prefix's blocks may still have the sliding window that ends with that block.
void Coordinator::consider_holders(const Prefix & prefix, int32_t blocks, Hit & hit) const {
    const int32_t tokens = blocks * block_size();
    if (tokens <= hit.tokens || prefix.splits_input(tokens)) {
        return;
    }
    for (const int32_t holder : groups_[0]->holders(groups_[0]->prefixes().block_of(prefix, blocks - 1))) {
        if (every_group_has(holder, tokens)) {
            consider_fork(prefix, holder, tokens, hit);
        }
    }
}

bool Coordinator::every_group_has(int32_t sequence, int32_t tokens) const {
    return std::all_of(groups_.begin(), groups_.end(),
                       [&](const Tables * group) { return group->length(sequence) >= tokens; });
}

bool Coordinator::can_resume(int32_t sequence, const Prefix & prefix, int32_t tokens) const {
    return tokens == 0 ||
           (tokens <= length(sequence) && (!has_state() || state().can_resume(sequence, prefix, tokens)));
}

void Coordinator::consider_fork(const Prefix & prefix, int32_t sequence, int32_t tokens, Hit & hit) const {
    if (keeps_whole_sequences()) {
        tokens = index_.sequence_snapshots()->resumable_tokens(prefix, tokens, length(sequence));
    }
    if (tokens > hit.tokens && !slides() && (keeps_whole_sequences() || can_resume(sequence, prefix, tokens))) {
        const int64_t blocks = groups_.empty() ? blocks_of(std::max(prefix.length(), length(sequence)))
                                               : blocks_of(prefix.length()) - tokens / block_size();
        hit = {tokens, blocks, sequence, false, hit.branch_point, hit.tokens_in_blocks};
    }
}

// The sequence's own KV needs no copy, so it wins a tie.
void Coordinator::consider_continuing(const Prefix & prefix, int32_t sequence, Hit & hit) const {
    if (const int32_t own = length(sequence); own >= std::max(hit.tokens, 1) && can_resume(sequence, prefix, own)) {
        const int64_t held = groups_.empty() ? blocks_of(own) : own / block_size();
        hit = {own, blocks_of(prefix.length()) - held, sequence, false, hit.branch_point, hit.tokens_in_blocks};
    }
}

int32_t Coordinator::resume(int32_t sequence, const Prefix & prefix, const Hit & hit) {
    try {
        set_length(sequence, hit.tokens);
        if (hit.tokens > 0 && !try_resume(sequence, prefix, hit)) {
            release(sequence);
        }
    } catch (...) {
        release(sequence);
        throw;
    }
    return length(sequence);
}

bool Coordinator::try_resume(int32_t sequence, const Prefix & prefix, const Hit & hit) {
    if (SequenceSnapshots * whole = index_.sequence_snapshots()) {
        const bool is_copied = hit.fork_of ? whole->memory().fork(*hit.fork_of, sequence, length(*hit.fork_of))
                                           : whole->restore(sequence, whole->find(prefix, hit.tokens));
        return is_copied &&
               (can_resume(sequence, prefix, hit.tokens) || try_restore_state(sequence, prefix, hit.tokens)) &&
               truncate(sequence, prefix, hit.tokens) > 0;
    }
    if (hit.fork_of) {
        return try_fork(*hit.fork_of, sequence, hit.tokens);
    }
    if (hit.needs_snapshot) {
        return try_restore_state(sequence, prefix, hit.tokens);
    }
    return !prefix.splits_input(attach(sequence, prefix, hit.tokens / block_size()) * block_size());
}

// Returns how many blocks the sequence then has in every group.
int32_t Coordinator::attach(int32_t sequence, const Prefix & prefix, int32_t blocks) {
    for (Tables * group : groups_) {
        blocks = group->prefixes().attach(sequence, prefix, blocks);
    }
    truncate_blocks(sequence, blocks * block_size());
    return blocks;
}

// A group gives the child only whole blocks if it has no free block for the rest. That will do for a model without
// state.
bool Coordinator::try_fork(int32_t parent, int32_t child, int32_t tokens) {
    for (Tables * group : groups_) {
        group->fork(parent, child, tokens);
    }
    return !has_state() || (every_group_has(child, tokens) && state().fork(parent, child, tokens));
}

bool Coordinator::try_restore_state(int32_t sequence, const Prefix & prefix, int32_t tokens) {
    const Snapshots::Content content = index_.snapshots()->fetch(prefix, tokens);
    if (!content || attach(sequence, prefix, tokens / block_size()) < tokens / block_size()) {
        return false;
    }
    if (!state().write(sequence, tokens, *content)) {
        index_.warnings().add("a snapshot could not be restored");
        return false;
    }
    return true;
}

// Some kinds of draft model stay one token behind the model. A group that is further behind has skipped tokens, so its
// blocks do not match the prefix.
void Coordinator::publish(int32_t sequence, const Prefix & prefix, int32_t computed) {
    for (Tables * group : groups_) {
        if (const int32_t held = group->length(sequence); held >= computed - 1) {
            group->prefixes().publish(sequence, prefix, std::min(computed, held));
        }
    }
}

bool Coordinator::holds_start_of(int32_t sequence, const Prefix & prefix) const {
    const int32_t tokens = length(sequence);
    return tokens > 0 && tokens <= prefix.length() && !prefix.splits_input(tokens) &&
           every_group_has(sequence, tokens) && can_resume(sequence, prefix, tokens);
}

void Coordinator::take_snapshot(int32_t sequence, const Prefix & prefix,
                                const std::optional<Forecast> & forecast) noexcept {
    try_or_skip([&] {
        if (snapshots() != nullptr && holds_start_of(sequence, prefix)) {
            publish(sequence, prefix, length(sequence));
            index_.snapshots()->take(sequence, prefix, length(sequence),
                                     forecast.value_or(Forecast{{{length(sequence), 1}}}));
        }
    });
}

void Coordinator::take_sequence_snapshot(int32_t sequence, const Prefix & prefix) noexcept {
    try_or_skip([&] {
        if (keeps_whole_sequences() && holds_start_of(sequence, prefix)) {
            index_.sequence_snapshots()->take(sequence, prefix, length(sequence));
        }
    });
}

// A group that holds no more than `tokens` is spared the truncation, because llama.cpp may search all its cells for it.
void Coordinator::truncate_blocks(int32_t sequence, int32_t tokens) {
    for (Tables * group : groups_) {
        if (group->length(sequence) > tokens) {
            group->truncate(sequence, tokens);
        } else {
            group->prefixes().rewind(sequence, tokens / block_size());
        }
    }
}

int32_t Coordinator::truncate(int32_t sequence, const Prefix & prefix, int32_t tokens) {
    if (tokens > 0 && tokens <= length(sequence)) {
        truncate_blocks(sequence, tokens);
        set_length(sequence, tokens);
        if ((snapshots() == nullptr || state().truncate(sequence, prefix, tokens)) && length(sequence) == tokens &&
            can_resume(sequence, prefix, tokens)) {
            return tokens;
        }
    }
    release(sequence);
    return 0;
}

void Coordinator::release(int32_t sequence) {
    truncate_blocks(sequence, 0);
    if (length(sequence) > 0) {
        set_length(sequence, 0);
    }
    if (snapshots() != nullptr) {
        state().release(sequence);
    }
}

int32_t Coordinator::prepare_to_truncate(int32_t sequence, const Prefix & held, int32_t tokens) {
    const bool resumes = can_resume(sequence, held, tokens);
    if (!keeps_whole_sequences()) {
        return resumes ? tokens : 0;
    }
    tokens = resumes ? tokens : index_.sequence_snapshots()->resumable_tokens(held, tokens, length(sequence));
    if (SequenceSnapshots::is_mostly_lost(tokens, length(sequence))) {
        take_sequence_snapshot(sequence, held);
    }
    return resumes || (tokens > 0 && try_restore_state(sequence, held, tokens)) ? tokens : 0;
}

void Coordinator::discard(const Prefix & prefix, int32_t spared) {
    for (PrefixCache * index : indexes_) {
        index->discard(prefix, spared);
    }
}

void Coordinator::erase(const Prefix & prefix, int32_t spared) {
    for (PrefixCache * index : indexes_) {
        index->erase(prefix, spared);
    }
}

void Coordinator::purge(const Prefix & prefix, std::optional<int32_t> sequence) noexcept {
    for (PrefixCache * index : indexes_) {
        index->purge(prefix, sequence);
    }
}

void Coordinator::evict_until_free(int64_t blocks) noexcept {
    for (PrefixCache * index : indexes_) {
        index->evict_until_free(blocks);
    }
}

void Coordinator::compact(const std::vector<int32_t> & running, int64_t new_blocks) noexcept {
    for (Tables * group : groups_) {
        group->compact(running, new_blocks);
    }
}

// The groups divide what the snapshots leave of the store, so that none evicts what another has just written.
void Coordinator::save() const {
    const Store * store = index_.swap() != nullptr ? index_.swap()->store() : nullptr;
    if (store == nullptr) {
        return;
    }
    const int64_t left = store->folder()->max_bytes() - (snapshots() != nullptr ? index_.snapshots()->save() : 0);
    double block_bytes = 0;
    for (const PrefixCache * index : indexes_) {
        block_bytes += static_cast<double>(index->swap()->block_bytes());
    }
    for (const PrefixCache * index : indexes_) {
        const double share = static_cast<double>(index->swap()->block_bytes()) / block_bytes;
        index->save(static_cast<int64_t>(share * static_cast<double>(left)));
    }
}

const char * Coordinator::take_warning() const {
    for (PrefixCache * index : indexes_) {
        if (const char * warning = index->warnings().take()) {
            return warning;
        }
    }
    return nullptr;
}

} // namespace ggml_paged
