// Prefix caching over all of a model's memory, as vLLM's HybridKVCacheCoordinator does it.
#pragma once

#include "cpp/cache/tables.h"
#include "cpp/common/export.h"

#include <optional>
#include <vector>

namespace ggml_paged {

// A hit says how much of a prefix every group can resume from, and where that memory comes from.
struct Hit {
    int32_t tokens = 0;
    int64_t blocks = 0;             // It takes this many free or cached blocks to hold the whole prefix.
    std::optional<int32_t> fork_of; // This sequence has the tokens, if they do not come from the index.
    bool needs_snapshot = false;

    // The index knows the prefix this far, though it may have lost the KV.
    int32_t branch_point = 0;

    // The blocks of this many tokens can be had. If that is past `tokens`, only a snapshot is lacking.
    int32_t tokens_in_blocks = 0;
};

// A model's memory is a list of groups. A group of blocks, such as the full-attention layers or a draft model's, has
// tables and shares by reference. All other groups make up the sequence's state, which is shared through snapshots. A
// plain model has one group of blocks and no state.
//
// A model may have no group of blocks: it is recurrent, or its memory is of a kind that we cannot divide, and is
// shared through SequenceSnapshots. The coordinator then only counts the blocks that each sequence's tokens would fill.
//
// A sequence has the same id in every group.
class GGML_PAGED_CLASS_API Coordinator {
public:
    // `index` has the snapshots, if there are any. All sequences together may take at most `max_blocks`.
    Coordinator(PrefixCache & index, std::vector<Tables *> groups, int32_t max_blocks = INT32_MAX);

    // Coordinates one set of tables, which are a group only if they can share their blocks.
    explicit Coordinator(Tables & tables);

    int32_t block_size() const { return index_.block_size(); }
    int32_t max_blocks() const { return max_blocks_; }
    int64_t blocks_of(int32_t tokens) const;
    const Snapshots * snapshots() const { return index_.snapshots(); }

    // True if a sequence cannot resume from blocks alone, and cannot be rolled back at will.
    bool has_state() const { return snapshots() != nullptr && state().is_required(); }
    bool takes_snapshots() const { return snapshots() != nullptr && snapshots()->max_bytes() > 0; }
    bool keeps_whole_sequences() const { return index_.sequence_snapshots() != nullptr; }
    bool can_share() const { return !groups_.empty() || has_state() || keeps_whole_sequences(); }

    int32_t length(int32_t sequence) const;

    // Records how many tokens a sequence has computed. A group of blocks knows that by itself.
    void set_length(int32_t sequence, int32_t tokens);

    // These give the figure of the group that is the shortest of blocks, or that needs the most.
    int64_t available_blocks() const;
    int64_t blocks_to_append(int32_t sequence, int32_t tokens) const;

    // True if blocks are released as they leave a sliding window. Tables::most_blocks_held then applies.
    bool slides() const { return !groups_.empty() && groups_[0]->window() > 0; }
    int64_t most_blocks_held(int32_t tokens, int32_t chunk) const;

    // These serve pools whose memory comes on demand. The first two do for every group what the Pool's function does.
    void commit_free_blocks(int64_t blocks) noexcept;
    void undo_shrink() noexcept;
    int64_t blocks_without_memory() const;

    // Returns the longest hit of at most `max_tokens`. It changes nothing.
    Hit find(const Prefix & prefix, int32_t max_tokens) const;

    // True if decoding could go on after the prefix's first `tokens`, with the memory that the sequence has now.
    bool can_resume(int32_t sequence, const Prefix & prefix, int32_t tokens) const;

    // Changes `hit` to fork the first `tokens` of `sequence`, if that is possible and reuses more. Unlike the index, a
    // fork also reuses the tokens of a partly filled block.
    void consider_fork(const Prefix & prefix, int32_t sequence, int32_t tokens, Hit & hit) const;

    // Changes `hit` to go on in `sequence`, which holds the start of the prefix, unless that reuses less.
    void consider_continuing(const Prefix & prefix, int32_t sequence, Hit & hit) const;

    // Gives an empty sequence the hit's memory. Returns the sequence's length, which is less than `hit.tokens` if a
    // block or the snapshot cannot be had. If this throws, the sequence is empty.
    int32_t resume(int32_t sequence, const Prefix & prefix, const Hit & hit);

    // Shares the whole blocks among the sequence's first `computed` tokens.
    void publish(int32_t sequence, const Prefix & prefix, int32_t computed);

    // These take a snapshot of a sequence that holds the first tokens of `prefix`, none of which may still be rolled
    // back. The first copies its state. The second copies all of it, and does nothing unless keeps_whole_sequences.
    // Without a forecast, the next prompt is expected to go on from the sequence's end.
    void take_snapshot(int32_t sequence, const Prefix & prefix, const std::optional<Forecast> & forecast = {}) noexcept;
    void take_sequence_snapshot(int32_t sequence, const Prefix & prefix) noexcept;

    // Returns where decoding can resume in a sequence that holds `held`, at `tokens` or before. The caller must then
    // truncate the sequence there. An index that keeps whole sequences may take this one, and give it an earlier state.
    int32_t prepare_to_truncate(int32_t sequence, const Prefix & held, int32_t tokens);

    // Keeps the prefix's first `tokens` in the sequence, or nothing if decoding could not go on. Returns the length.
    int32_t truncate(int32_t sequence, const Prefix & prefix, int32_t tokens);
    void release(int32_t sequence);

    // Writes the snapshots and the blocks that are storable to the store, if there is one. All groups must share it.
    void save() const;

    // Each of these does for every group what PrefixCache's function of the same name does.
    void discard(const Prefix & prefix, int32_t spared);
    void erase(const Prefix & prefix, int32_t spared);
    void purge(const Prefix & prefix, std::optional<int32_t> sequence) noexcept;
    void evict_until_free(int64_t blocks) noexcept;
    const char * take_warning() const;

    // Does Tables::compact for every group.
    void compact(const std::vector<int32_t> & running, int64_t new_blocks) noexcept;

private:
    SequenceState & state() const { return index_.snapshots()->state(); }
    bool every_group_has(int32_t sequence, int32_t tokens) const;
    bool holds_start_of(int32_t sequence, const Prefix & prefix) const;
    Hit find_whole_sequence(const Prefix & prefix, int32_t max_tokens) const;
    void consider_holders(const Prefix & prefix, int32_t blocks, Hit & hit) const;
    int32_t attach(int32_t sequence, const Prefix & prefix, int32_t blocks);
    bool try_resume(int32_t sequence, const Prefix & prefix, const Hit & hit);
    bool try_fork(int32_t parent, int32_t child, int32_t tokens);
    bool try_restore_state(int32_t sequence, const Prefix & prefix, int32_t tokens);
    void truncate_blocks(int32_t sequence, int32_t tokens);

    PrefixCache & index_;
    std::vector<Tables *> groups_;
    std::vector<PrefixCache *> indexes_; // This has `index_` and those of the groups, each once.
    int32_t max_blocks_;

    // These count tokens and blocks only if there is no group.
    std::vector<int32_t> lengths_; // [sequence]
    int64_t counted_blocks_ = 0;
};

} // namespace ggml_paged
