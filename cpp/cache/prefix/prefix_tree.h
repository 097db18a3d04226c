#pragma once

#include "ggml_paged/common.h"

#include <memory>
#include <string>
#include <unordered_map>

namespace ggml_paged {

using HashFunction = uint64_t (*)(uint64_t seed, const void * data, size_t bytes);

// The known prefixes, a node for each block. The hash only finds a node: what makes it the right one is its key and its
// parent. A node lives while it is held, or has a child, so a chain outlasts the eviction of its blocks.
class PrefixTree {
public:
    struct Node {
        Node * parent;
        std::string key;
        uint64_t hash; // of all the keys from the first
        size_t whole_key_bytes;
        int32_t blocks;     // up to and with this one
        bool storable;      // as its prefix is
        int32_t block = -1; // in the pool
        int32_t holders = 0;
        std::unique_ptr<Node> child = nullptr; // any further ones are in `branches_`
    };

    explicit PrefixTree(HashFunction hash) : hash_(hash) {}
    PrefixTree(const PrefixTree &) = delete;
    PrefixTree & operator=(const PrefixTree &) = delete;
    GGML_PAGED_API ~PrefixTree();

    uint64_t hash_after(uint64_t previous, const std::string & key) const {
        return hash_(previous, key.data(), key.size());
    }

    // A null parent stands before the first block.
    const Node * find(const Node * parent, uint64_t hash, const std::string & key) const;

    // Makes the child if need be. The caller's hold on `parent` becomes one on the child.
    Node * descend(Node * parent, std::string key, bool storable);

    static void hold(Node * node) noexcept;
    void let_go(Node * node) noexcept;

    // The keys from the first to this one, end to end.
    static std::string whole_key(const Node & node);

private:
    HashFunction hash_;

    // Most nodes are an only child, and stay out of this table, which would outgrow the processor's caches.
    std::unordered_multimap<uint64_t, std::unique_ptr<Node>> branches_;
};

} // namespace ggml_paged
