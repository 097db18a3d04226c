#pragma once

#include "cpp/cache/prefix/prefix.h"
#include "cpp/cache/prefix/prefix_tree.h"
#include "cpp/cache/swap/swap.h"

#include <memory>

namespace ggml_paged {

class Tables;

// Lets a sequence start from whole blocks that another computed. They may be in use, cached in the pool, or swapped
// out.
//
// Swapping is no separate thing: a preempted sequence's blocks become cached, and a cached block is copied out only
// when the pool needs its place.
class GGML_PAGED_API PrefixCache {
public:
    // Where each of a prefix's blocks is.
    enum class Place : uint8_t { nowhere, swapped, cached, in_use };

    PrefixCache(Tables & tables, HashFunction hash) : tables_(tables), tree_(hash) {}

    // Replaces the tiers below the pool. Throws on bad `params`, and then changes nothing.
    Swap & set_swap(const ggml_paged_swap_params & params);
    void remove_swap() { swap_.reset(); }
    Swap * swap() const { return swap_.get(); }
    const char * take_warning() const { return swap_ ? swap_->take_warning() : nullptr; }

    // Of the first `blocks`, or of fewer if no later one could be of use.
    std::vector<Place> locate(const Prefix & prefix, int32_t blocks) const;

    // Whether all is there that the token after `blocks` needs.
    bool can_resume(const std::vector<Place> & places, int32_t blocks) const;
    int32_t longest_resumable(const std::vector<Place> & places) const;

    // Gives an empty sequence those blocks, which can_resume has approved. Returns how many it got: fewer if one cannot
    // be swapped in.
    int32_t attach(int32_t sequence, const Prefix & prefix, int32_t blocks);

    // Offers the whole blocks among the sequence's first `computed` tokens: all, or if it throws none.
    void publish(int32_t sequence, const Prefix & prefix, int32_t computed);

    // The block is about to change, so it no longer stands for a prefix. It may never have.
    void forget(int32_t block) noexcept;

    // Drops the prefix's blocks from `first` on, if they are cached or in host memory.
    void discard(const Prefix & prefix, int32_t first);

    // Leaves nothing of a private request in the pool's cache or in host memory. `sequence` is its own, if it has one.
    void purge(const Prefix & prefix, std::optional<int32_t> sequence) noexcept;

    // The sequence has just been cut to that many whole blocks.
    void rewind(int32_t sequence, int32_t blocks) noexcept;

    // Evicts, the least recently used first, until that many blocks are free or none is cached.
    void make_room(int64_t blocks) noexcept;

    // Writes every known block that is storable to the store on disk.
    void save() const;

private:
    using Node = PrefixTree::Node;

    void withdraw(int32_t sequence) noexcept;
    bool bring(Node & node);
    bool offer(Node & node, int32_t block);
    void bind(Node & node, int32_t block);
    void unbind(Node & node) noexcept;

    Tables & tables_;
    PrefixTree tree_;
    std::vector<Node *> by_block_;                  // as far as blocks have been published
    std::unordered_map<int32_t, Node *> published_; // each sequence's last node
    std::unique_ptr<Swap> swap_;
};

} // namespace ggml_paged
