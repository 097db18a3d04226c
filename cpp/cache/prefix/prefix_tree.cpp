#include "cpp/cache/prefix/prefix_tree.h"

#include <algorithm>
#include <vector>

namespace ggml_paged {

// Each chain is freed in a loop, because recursive destructors would overflow the stack on a long prefix.
PrefixTree::~PrefixTree() {
    for (auto & [hash, node] : branches_) {
        while (node) {
            node = std::move(node->child);
        }
    }
}

const PrefixTree::Node * PrefixTree::find(const Node * parent, uint64_t hash, const std::string & key) const {
    if (parent != nullptr && parent->child && parent->child->key == key) {
        return parent->child.get();
    }
    for (auto [entry, end] = branches_.equal_range(hash); entry != end; ++entry) {
        if (entry->second->parent == parent && entry->second->key == key) {
            return entry->second.get();
        }
    }
    return nullptr;
}

PrefixTree::Node * PrefixTree::descend(Node * parent, std::string key, bool storable) {
    const uint64_t hash = hash_after(parent != nullptr ? parent->hash : 0, key);
    auto * child = const_cast<Node *>(find(parent, hash, key));
    if (child == nullptr) {
        const int32_t blocks = parent != nullptr ? parent->blocks + 1 : 1;
        auto made = std::make_unique<Node>(Node{parent, std::move(key), hash, blocks, storable});
        child = made.get();
        if (parent != nullptr && !parent->child) {
            parent->child = std::move(made);
        } else {
            branches_.emplace(hash, std::move(made));
        }
        retain(parent);
    }
    retain(child);
    release(parent);
    return child;
}

void PrefixTree::retain(Node * node) noexcept {
    if (node != nullptr) {
        ++node->references;
    }
}

void PrefixTree::release(Node * node) noexcept {
    while (node != nullptr && --node->references == 0) {
        Node * const parent = node->parent;
        if (parent != nullptr && parent->child.get() == node) {
            parent->child.reset();
        } else {
            const auto [first, last] = branches_.equal_range(node->hash);
            branches_.erase(std::find_if(first, last, [&](const auto & entry) { return entry.second.get() == node; }));
        }
        node = parent;
    }
}

std::string PrefixTree::chained_key(const Node * parent, const std::string & key) {
    const auto chained = [](const Node * before, const std::string & own) {
        const Digest digest = before != nullptr ? *before->digest : Digest{};
        return std::string(digest.data(), digest.size()) + own;
    };
    std::vector<const Node *> without_digest;
    for (const Node * link = parent; link != nullptr && !link->digest; link = link->parent) {
        without_digest.push_back(link);
    }
    for (auto link = without_digest.rbegin(); link != without_digest.rend(); ++link) {
        (*link)->digest = std::make_unique<Digest>(sha256(chained((*link)->parent, (*link)->key)));
    }
    return chained(parent, key);
}

std::string PrefixTree::whole_key(const Node & node) {
    std::vector<const Node *> chain;
    for (const Node * link = &node; link != nullptr; link = link->parent) {
        chain.push_back(link);
    }
    std::string key;
    for (auto link = chain.rbegin(); link != chain.rend(); ++link) {
        key += (*link)->key;
    }
    return key;
}

// A node has up to four allocations: itself, its key, its digest and its entry among the tree's branches.
int64_t KeptNodes::bytes_of(const PrefixTree::Node & node) {
    constexpr size_t overhead_bytes = 112;
    return static_cast<int64_t>(sizeof(node) + node.key.capacity() + sizeof(Digest) + overhead_bytes);
}

// A node counts the entries that hang on it, and the children that lead to one.
void KeptNodes::add(PrefixTree::Node * node) noexcept {
    for (; node != nullptr && node->kept[keeper_]++ == 0; node = node->parent) {
        bytes_ += bytes_of(*node);
    }
}

void KeptNodes::remove(PrefixTree::Node * node) noexcept {
    for (; node != nullptr && --node->kept[keeper_] == 0; node = node->parent) {
        bytes_ -= bytes_of(*node);
    }
}

} // namespace ggml_paged
