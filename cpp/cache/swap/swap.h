// Swaps KV blocks between the pool and two tiers below it: host memory and the store on disk.
#pragma once

#include "cpp/cache/prefix/prefix_tree.h"
#include "cpp/cache/swap/store.h"
#include "cpp/common/export.h"
#include "ggml_paged/prefix.h"

#include <memory>
#include <vector>

namespace ggml_paged {

// A block that the pool evicts is swapped out to host memory, and a block that host memory evicts goes to the store.
// A failed copy is not an error: it adds a warning, and the block is computed again. The limit on host memory covers
// the blocks' KV and all that the index keeps for them.
class GGML_PAGED_CLASS_API Swap {
public:
    using Node = PrefixTree::Node;

    // `tree` and `warnings` must outlive this object, because each block in host memory holds a reference to its node.
    // If `folder` is null, the constructor opens the store's folder itself.
    Swap(const ggml_paged_swap_params & params, std::shared_ptr<StoreFolder> folder, int32_t block_size,
         PrefixTree & tree, Warnings & warnings);
    Swap(const Swap &) = delete;
    Swap & operator=(const Swap &) = delete;
    ~Swap();

    size_t block_bytes() const { return params_.block_bytes; }

    // Returns null if there is no store.
    Store * store() const { return store_.get(); }

    // True if a tier has a block with this hash. Only `fetch` confirms that the block is the right one.
    bool has(uint64_t hash) const { return host_.has(hash) || (store_ && store_->has_block(hash)); }

    // Copies a block that is about to be evicted to the first tier, unless a tier has it or recomputing it is faster.
    void swap_out(Node & node);

    // Returns the block's KV from host memory or the store, or nothing if neither has it.
    std::optional<std::string> fetch(const Node & node);

    // Copies fetched KV into a block of the pool. Returns false if the copy fails.
    bool swap_in(const std::string & content, int32_t block);

    void drop_from_host(const Node & node);

    // Writes the given blocks of the pool, and the blocks in host memory, to the store, however slow the store is.
    // Their files take at most `max_bytes`.
    void save(std::vector<const Node *> nodes, int64_t max_bytes);

    // Records prefill's time for one token. A tier is skipped while swapping out and in is slower than recomputing.
    void note_token_seconds(double seconds);

    // From now on, blocks are swapped out to host memory even when recomputing them would be faster.
    void always_use_host() { always_uses_host_ = true; }

    void add_to(ggml_paged_cache_stats & stats) const;

private:
    struct HostBlock {
        Node * node;
        std::string content;
    };

    bool is_faster_than_recompute(double & tier_seconds) const;
    std::optional<std::string> copy_out(const Node & node);
    const HostBlock * find_in_host(const Node & node);
    void add_to_host(Node & node, std::string content);
    void release(Node & node) noexcept;
    int64_t host_bytes() const { return host_.bytes() + nodes_.bytes(); }
    void evict_from_host();
    bool fits_in_host(const Node & node) const;
    bool belongs_in_host();
    bool belongs_in_store(const Node & node);
    void write_to_store(const Node & node, const std::string & content);

    ggml_paged_swap_params params_;
    int32_t block_size_;
    PrefixTree & tree_;
    Warnings & warnings_;
    bool always_uses_host_ = false;
    Lru<uint64_t, HostBlock> host_;
    KeptNodes nodes_{KeptNodes::Keeper::swap};
    std::unique_ptr<Store> store_; // The pointer is null if there is no store.

    // These fields estimate the time to compute one block, to copy it to host memory, and to copy it to disk. Each is 0
    // until it has been measured.
    double block_seconds_ = 0;
    double copy_seconds_ = 0;
    double disk_seconds_ = 0;

    int64_t bytes_out_ = 0;
    int64_t bytes_in_ = 0;
};

} // namespace ggml_paged
