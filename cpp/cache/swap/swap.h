#pragma once

#include "cpp/cache/prefix/prefix_tree.h"
#include "cpp/cache/swap/store.h"
#include "ggml_paged/prefix.h"

#include <deque>
#include <memory>

namespace ggml_paged {

// Where evicted blocks go: to host memory, and from there to the store on disk. Whatever fails here only costs a
// recompute, and leaves a warning.
class GGML_PAGED_API Swap {
public:
    using Node = PrefixTree::Node;

    // A block in host memory holds its node in `tree`, which must outlive this object.
    Swap(const ggml_paged_swap_params & params, int32_t block_size, PrefixTree & tree);
    Swap(const Swap &) = delete;
    Swap & operator=(const Swap &) = delete;
    ~Swap();

    bool has_store() const { return store_ != nullptr; }

    // By the hash alone. `fetch` compares the key.
    bool has(uint64_t hash) const { return host_.has(hash) || (store_ && store_->has(hash)); }

    void swap_out(Node & node);
    std::optional<std::string> fetch(const Node & node);
    bool swap_in(const std::string & content, int32_t block);
    void drop_from_host(const Node & node);

    // Writes these blocks of the pool to the store, and those in host memory, whatever that costs.
    void save(std::vector<const Node *> nodes);

    // What computing a token takes. A tier that takes longer than that to store a token and bring it back is left out.
    void note_token_seconds(double seconds);

    // Exempts host memory from that rule.
    void always_use_host() { always_uses_host_ = true; }

    void add_to(ggml_paged_cache_stats & stats) const;

    // Null if there is none. Valid until the next call.
    const char * take_warning();

private:
    struct Held {
        Node * node;
        std::string content;
    };

    bool pays(double & store_seconds) const;
    std::optional<std::string> copy_out(const Node & node);
    const Held * in_host(const Node & node);
    void hold(Node & node, std::string content);
    bool belongs_in_store(const Node & node);
    void write_to_store(const Node & node, const std::string & content);
    void warn(const std::string & text);

    ggml_paged_swap_params params_;
    int32_t block_size_;
    PrefixTree & tree_;
    bool always_uses_host_ = false;
    Lru<uint64_t, Held> host_;
    std::unique_ptr<Store> store_; // may be null

    // For one block. 0: not measured yet.
    double block_seconds_ = 0;
    double copy_seconds_ = 0;
    double disk_seconds_ = 0;

    int64_t bytes_out_ = 0;
    int64_t bytes_in_ = 0;
    int64_t failures_ = 0;
    std::deque<std::string> warnings_;
    std::string taken_warning_;
};

} // namespace ggml_paged
