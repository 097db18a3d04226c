#include "cpp/cache/prefix_tree.h"

#include <vector>

namespace ggml_paged {

const PrefixTree::Node * PrefixTree::find(const Node * parent, uint64_t hash, const std::string & key) const {
    for (auto [entry, end] = nodes_.equal_range(hash); entry != end; ++entry) {
        if (entry->second.parent == parent && entry->second.key == key) {
            return &entry->second;
        }
    }
    return nullptr;
}

PrefixTree::Node * PrefixTree::descend(Node * parent, std::string key) {
    const uint64_t hash = hash_after(parent != nullptr ? parent->hash : 0, key);
    auto * child = const_cast<Node *>(find(parent, hash, key));
    if (child == nullptr) {
        child = &nodes_.emplace(hash, Node{parent, std::move(key), hash, parent != nullptr ? parent->blocks + 1 : 1})
                     ->second;
        hold(parent);
    }
    hold(child);
    let_go(parent);
    return child;
}

void PrefixTree::hold(Node * node) noexcept {
    if (node != nullptr) {
        ++node->holders;
    }
}

void PrefixTree::let_go(Node * node) noexcept {
    while (node != nullptr && --node->holders == 0) {
        auto entry = nodes_.equal_range(node->hash).first;
        while (&entry->second != node) {
            ++entry;
        }
        node = node->parent;
        nodes_.erase(entry);
    }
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

} // namespace ggml_paged
