// Prefix caching: lets a sequence start from whole blocks that another sequence computed, and evicts cached blocks.
#pragma once

#include "cpp/cache/prefix/prefix.h"
#include "cpp/cache/prefix/prefix_tree.h"
#include "cpp/cache/prefix/sequence_snapshots.h"
#include "cpp/cache/prefix/snapshots.h"
#include "cpp/cache/swap/swap.h"
#include "cpp/common/export.h"

#include <memory>

namespace ggml_paged {

class Tables;

// A sequence publishes its whole blocks, and a later sequence with the same prefix attaches them. A published block is
// in use while a sequence holds it, then cached until it is evicted, and after that swapped out or lost.
//
// Preemption needs no swapping of its own: a preempted sequence's blocks become cached, and a cached block is swapped
// out only when it is evicted.
class GGML_PAGED_CLASS_API PrefixCache {
public:
    enum class Location : uint8_t { nowhere, swapped, cached, in_use };

    PrefixCache(Tables & tables, HashFunction hash) : tables_(tables), tree_(hash) {}

    // Replaces the tiers below the pool. Throws on bad `params`, and then changes nothing. `folder` is the store's
    // folder, if another cache has opened it already.
    Swap & set_swap(const ggml_paged_swap_params & params, std::shared_ptr<StoreFolder> folder = nullptr);
    void remove_swap() { swap_.reset(); }
    Swap * swap() const { return swap_.get(); }

    // Replaces the snapshots with an empty set for this state. A null `state` turns snapshots off.
    void set_snapshots(std::unique_ptr<SequenceState> state, int64_t max_bytes);
    Snapshots * snapshots() const { return snapshots_.get(); }

    // Makes the index keep whole sequences in place of blocks. Call set_snapshots, and any set_swap, first.
    void set_sequence_snapshots(std::unique_ptr<SequenceState> memory, int64_t max_bytes, int32_t max_length);
    SequenceSnapshots * sequence_snapshots() const { return sequence_snapshots_.get(); }

    int32_t block_size() const;
    PrefixTree & tree() { return tree_; }
    Warnings & warnings() { return warnings_; }
    void add_to(ggml_paged_cache_stats & stats) const;

    // Returns how many of the prefix's first `blocks` blocks have a node in the tree, with or without their KV.
    int32_t known_blocks(const Prefix & prefix, int32_t blocks) const;

    // Returns the pool's block for the prefix's block number `index`, or -1 if the pool lacks it.
    int32_t block_of(const Prefix & prefix, int32_t index) const;

    // Returns where each of the prefix's first `blocks` blocks is. Without a sliding window the list ends before the
    // first missing block, because no later block could be used.
    std::vector<Location> locate(const Prefix & prefix, int32_t blocks) const;

    // True if decoding can resume after `blocks` blocks: every block that the next token attends to is in the pool or
    // swapped out.
    bool can_resume(const std::vector<Location> & locations, int32_t blocks) const;

    // Gives an empty sequence the prefix's first `blocks` blocks, for which can_resume must be true. Returns how many
    // blocks the sequence got, which is fewer if a block cannot be swapped in.
    int32_t attach(int32_t sequence, const Prefix & prefix, int32_t blocks);

    // Shares the whole blocks among the sequence's first `computed` tokens. If this throws, it has shared no new block.
    void publish(int32_t sequence, const Prefix & prefix, int32_t computed);

    // Takes a block whose KV is about to change out of the index. Does nothing if the block is not published.
    void forget(int32_t block) noexcept;

    // Records that a block's KV and sequences have moved to another block. Does nothing if it is not published.
    void rebind(int32_t from, int32_t to);

    // Drops the blocks and snapshots that go past the prefix's first `spared` tokens, if they are cached or in host
    // memory, without swapping them out.
    void discard(const Prefix & prefix, int32_t spared);

    // Does what `discard` does, and removes the same blocks and snapshots from the store, whichever process wrote them.
    void erase(const Prefix & prefix, int32_t spared);

    // Removes all of a private request's blocks and snapshots from the index and from host memory. `sequence` is the
    // request's sequence, if it has one.
    void purge(const Prefix & prefix, std::optional<int32_t> sequence) noexcept;

    // Records that the sequence has just been truncated to `blocks` whole blocks.
    void rewind(int32_t sequence, int32_t blocks) noexcept;

    // Evicts cached blocks in LRU order, until `blocks` blocks are free or no block is cached.
    void evict_until_free(int64_t blocks) noexcept;

    // Writes the storable blocks or whole sequences to the store, which must exist, up to `max_bytes` of files.
    void save(int64_t max_bytes) const;

private:
    using Node = PrefixTree::Node;

    const Node * deepest_node(const Prefix & prefix, int32_t blocks) const;
    void announce_evictions(int64_t free_blocks) noexcept;
    void evict(Node & node) noexcept;
    void unpublish(int32_t sequence) noexcept;
    bool ensure_in_pool(Node & node);
    bool try_bind(Node & node, int32_t block);
    void bind(Node & node, int32_t block);
    void unbind(Node & node) noexcept;

    Tables & tables_;
    PrefixTree tree_;
    std::vector<Node *> by_block_;                  // the node of each published block, else null
    std::unordered_map<int32_t, Node *> published_; // the last node that each sequence shares
    Warnings warnings_;
    std::unique_ptr<Swap> swap_;
    std::unique_ptr<Snapshots> snapshots_;
    std::unique_ptr<SequenceSnapshots> sequence_snapshots_;
};

} // namespace ggml_paged
