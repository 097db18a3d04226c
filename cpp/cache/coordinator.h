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
    int64_t blocks = 0;             // free or cached blocks that it takes to hold the whole prefix
    std::optional<int32_t> fork_of; // a sequence that has the tokens, if they do not come from the index
    bool needs_snapshot = false;

    // The index knows the prefix this far. If that is past `tokens`, only a snapshot is lacking.
    int32_t branch_point = 0;
};

// A model's memory is a list of groups. A group of blocks, such as the full-attention layers or a draft model's, has
// tables and shares by reference. All other groups make up the sequence's state, which is shared through snapshots. A
// plain model has one group of blocks and no state.
//
// A sequence has the same id in every group. The coordinator owns nothing.
class GGML_PAGED_CLASS_API Coordinator {
public:
    // `index` has the snapshots, if there are any. A model without attention layers has no `groups`.
    Coordinator(PrefixCache & index, std::vector<Tables *> groups);

    // Coordinates one set of tables, which are a group only if they can share their blocks.
    explicit Coordinator(Tables & tables);

    int32_t block_size() const { return index_.block_size(); }
    const Snapshots * snapshots() const { return index_.snapshots(); }

    // True if a sequence cannot resume from blocks alone, and cannot be rolled back at will.
    bool has_state() const { return snapshots() != nullptr && state().is_required(); }
    bool can_share() const { return !groups_.empty() || has_state(); }

    int32_t length(int32_t sequence) const;

    // These give the figure of the group that is the shortest of blocks, or that needs the most.
    int64_t available_blocks() const;
    int64_t blocks_to_append(int32_t sequence, int32_t tokens) const;

    // These serve pools whose memory comes on demand. The first two do for every group what the Pool's function does.
    void commit_free_blocks(int64_t blocks) noexcept;
    void regrow() noexcept;
    int64_t blocks_without_memory() const;

    // Returns the longest hit of at most `max_tokens`. It changes nothing.
    Hit find(const Prefix & prefix, int32_t max_tokens) const;

    // True if decoding could go on after the sequence's first `tokens`, with the memory that the sequence has now.
    bool can_resume(int32_t sequence, int32_t tokens) const;

    // Changes `hit` to fork the first `tokens` of `sequence`, if that is possible and reuses more. Unlike the index, a
    // fork also reuses the tokens of a partly filled block.
    void consider_fork(const Prefix & prefix, int32_t sequence, int32_t tokens, Hit & hit) const;

    // Gives an empty sequence the hit's memory. Returns the sequence's length, which is less than `hit.tokens` if a
    // block or the snapshot cannot be had. If this throws, the sequence is empty.
    int32_t resume(int32_t sequence, const Prefix & prefix, const Hit & hit);

    // Shares the whole blocks among the sequence's first `computed` tokens.
    void publish(int32_t sequence, const Prefix & prefix, int32_t computed);

    // Takes a snapshot of a sequence that holds the first tokens of `prefix`, none of which may still be rolled back.
    void take_snapshot(int32_t sequence, const Prefix & prefix) noexcept;

    // Keeps the sequence's first `tokens`, for which can_resume must be true.
    void truncate(int32_t sequence, int32_t tokens);
    void release(int32_t sequence) { truncate(sequence, 0); }

    // Writes the snapshots and the blocks that are storable to the store, if there is one. All groups must share it.
    void save() const;

    // Each of these does for every group what PrefixCache's function of the same name does.
    void discard(const Prefix & prefix, int32_t spared);
    void erase(const Prefix & prefix, int32_t spared);
    void purge(const Prefix & prefix, std::optional<int32_t> sequence) noexcept;
    void evict_until_free(int64_t blocks) noexcept;
    const char * take_warning() const;

private:
    SequenceState & state() const { return index_.snapshots()->state(); }
    bool every_group_has(int32_t sequence, int32_t tokens) const;
    void consider_holders(const Prefix & prefix, int32_t blocks, Hit & hit) const;
    int32_t attach(int32_t sequence, const Prefix & prefix, int32_t blocks);
    bool try_fork(int32_t parent, int32_t child, int32_t tokens);
    bool try_restore(int32_t sequence, const Prefix & prefix, int32_t tokens);

    PrefixCache & index_;
    std::vector<Tables *> groups_;
    std::vector<PrefixCache *> indexes_; // `index_` and those of the groups, each once
};

} // namespace ggml_paged
