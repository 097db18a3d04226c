// The index of known prefixes: a tree with one node for each block, which does the job of a radix tree.
#pragma once

#include "cpp/common/sha256.h"

#include <array>
#include <memory>
#include <string>
#include <unordered_map>

namespace ggml_paged {

using HashFunction = uint64_t (*)(uint64_t seed, const void * data, size_t bytes);

// A hash only finds a node: the node's key and parent confirm the match. A node lives while it has a reference, and
// each child counts as one, so a node outlasts the eviction of its block if a later block is still known.
class PrefixTree {
public:
    struct Node {
        Node * parent;
        std::string key;
        uint64_t hash;      // chained over the keys from the first block to this one
        int32_t blocks;     // the node's depth: 1 for a prefix's first block
        bool storable;      // see Prefix::storable
        int32_t block = -1; // -1 unless the block is in the pool
        int32_t references = 0;
        std::unique_ptr<Node> child = nullptr;            // Further children are in `branches_`.
        mutable std::unique_ptr<Digest> digest = nullptr; // It is null until the store needs it.
        std::array<int32_t, 2> kept = {};                 // [KeptNodes::Keeper]
    };

    explicit PrefixTree(HashFunction hash) : hash_(hash) {}
    PrefixTree(const PrefixTree &) = delete;
    PrefixTree & operator=(const PrefixTree &) = delete;
    GGML_PAGED_API ~PrefixTree();

    uint64_t hash_after(uint64_t previous, const std::string & key) const {
        return hash_(previous, key.data(), key.size());
    }

    // Returns the child of `parent` with this key, or null. For a prefix's first block, `parent` is null.
    const Node * find(const Node * parent, uint64_t hash, const std::string & key) const;

    // Returns the child with this key, and makes it if need be. The caller's reference moves from `parent` to the
    // child.
    Node * descend(Node * parent, std::string key, bool storable);

    // These count references, and accept null. Releasing a node's last reference frees it and releases its parent.
    static void retain(Node * node) noexcept;
    void release(Node * node) noexcept;

    // Returns `key` after the digest of `parent`, which identifies the whole prefix in a constant size. A node's digest
    // is the SHA-256 of its own chained key, and is all zeros for a null `parent`.
    static std::string chained_key(const Node * parent, const std::string & key);

    // Returns the concatenated keys of the node's ancestors and the node, from the prefix's first block on.
    static std::string whole_key(const Node & node);

private:
    HashFunction hash_;

    // This table owns the roots and every child that is not its parent's `child`. Most nodes are an only child and stay
    // out of the table, which would otherwise outgrow the CPU's caches.
    std::unordered_multimap<uint64_t, std::unique_ptr<Node>> branches_;
};

// Adds up the bytes of the nodes that one tier of host memory keeps alive. An entry of the tier keeps its node and all
// of that node's ancestors, even those whose blocks are lost. Each node counts once.
class KeptNodes {
public:
    enum class Keeper : uint8_t { swap, snapshots };

    explicit KeptNodes(Keeper keeper) : keeper_(static_cast<size_t>(keeper)) {}

    static int64_t bytes_of(const PrefixTree::Node & node);
    int64_t bytes() const { return bytes_; }

    // These record that an entry hangs on the node, or no longer does. They accept null, and leave references alone.
    void add(PrefixTree::Node * node) noexcept;
    void remove(PrefixTree::Node * node) noexcept;

private:
    size_t keeper_;
    int64_t bytes_ = 0;
};

} // namespace ggml_paged
