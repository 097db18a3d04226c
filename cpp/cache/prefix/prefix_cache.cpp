#include "cpp/cache/prefix/prefix_cache.h"

#include "cpp/cache/tables.h"
#include "cpp/common/error.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {

Swap & PrefixCache::set_swap(const ggml_paged_swap_params & params) {
    swap_ = std::make_unique<Swap>(params, tables_.pool().block_size(), tree_);
    return *swap_;
}

std::vector<PrefixCache::Place> PrefixCache::locate(const Prefix & prefix, int32_t blocks) const {
    const Pool & pool = tables_.pool();
    std::vector<Place> places;
    const Node * node = nullptr;
    uint64_t hash = 0;
    for (int32_t i = 0; i < blocks; ++i) {
        const std::string key = prefix.block_key(i, pool.block_size());
        hash = tree_.hash_after(hash, key);
        node = i == 0 || node != nullptr ? tree_.find(node, hash, key) : nullptr;
        if (node != nullptr && node->block >= 0) {
            places.push_back(pool.fill(node->block) > 0 ? Place::in_use : Place::cached);
        } else if (swap_ && swap_->has(hash)) {
            places.push_back(Place::swapped);
        } else if (tables_.window() > 0) {
            places.push_back(Place::nowhere);
        } else {
            break;
        }
    }
    return places;
}

bool PrefixCache::can_resume(const std::vector<Place> & places, int32_t blocks) const {
    if (static_cast<size_t>(blocks) > places.size()) {
        return false;
    }
    const int32_t first = tables_.first_block_needed(blocks * tables_.pool().block_size());
    return std::count(places.begin() + first, places.begin() + blocks, Place::nowhere) == 0;
}

int32_t PrefixCache::longest_resumable(const std::vector<Place> & places) const {
    auto blocks = static_cast<int32_t>(places.size());
    while (!can_resume(places, blocks)) {
        --blocks;
    }
    return blocks;
}

int32_t PrefixCache::attach(int32_t sequence, const Prefix & prefix, int32_t blocks) {
    const int32_t block_size = tables_.pool().block_size();
    const int32_t first = tables_.first_block_needed(blocks * block_size);
    int32_t attached = 0;
    try {
        for (Node *& last = published_[sequence]; attached < blocks; ++attached) {
            last = tree_.descend(last, prefix.block_key(attached, block_size), prefix.storable);
            if (attached >= first && !bring(*last)) {
                break;
            }
            tables_.attach(sequence, attached >= first ? last->block : -1,
                           &prefix.tokens[static_cast<size_t>(attached) * block_size]);
        }
    } catch (...) {
        tables_.release(sequence);
        throw;
    }
    if (attached < blocks && first > 0) { // an earlier point would need blocks that were skipped
        tables_.release(sequence);
        return 0;
    }
    rewind(sequence, attached);
    return attached;
}

bool PrefixCache::bring(Node & node) {
    if (node.block >= 0 || !swap_ || !swap_->has(node.hash)) {
        return node.block >= 0;
    }
    // Read before anything is evicted, which could push this very block out of its tier.
    const std::optional<std::string> content = swap_->fetch(node);
    if (!content) {
        return false;
    }
    make_room(1);
    const std::optional<int32_t> block = tables_.pool_.free_block();
    if (!block || !swap_->swap_in(*content, *block)) {
        return false;
    }
    bind(node, *block);
    return true;
}

void PrefixCache::publish(int32_t sequence, const Prefix & prefix, int32_t computed) {
    const int32_t block_size = tables_.pool().block_size();
    Node *& last = published_[sequence];
    const int32_t first = last != nullptr ? last->blocks : 0;
    std::vector<Node *> bound;
    try {
        bound.reserve(std::max(0, computed / block_size - first));
        for (int32_t i = first; i < computed / block_size; ++i) {
            last = tree_.descend(last, prefix.block_key(i, block_size), prefix.storable);
            if (offer(*last, tables_.whole_block(sequence, i))) {
                bound.push_back(last);
            }
        }
    } catch (...) {
        for (Node * node : bound) {
            unbind(*node);
        }
        rewind(sequence, first);
        throw;
    }
}

bool PrefixCache::offer(Node & node, int32_t block) {
    if (block < 0 || tables_.pool().is_pinned(block)) {
        return false;
    }
    // A twin that nobody uses gives way, which frees its block.
    if (node.block >= 0 && tables_.pool().fill(node.block) == 0) {
        unbind(node);
    }
    if (node.block >= 0) {
        return false;
    }
    bind(node, block);
    return true;
}

void PrefixCache::withdraw(int32_t sequence) noexcept {
    const auto found = published_.find(sequence);
    for (Node * node = found != published_.end() ? found->second : nullptr; node != nullptr; node = node->parent) {
        if (node->block >= 0) {
            unbind(*node);
        }
    }
}

void PrefixCache::forget(int32_t block) noexcept {
    if (tables_.pool().is_pinned(block)) {
        unbind(*by_block_[block]);
    }
}

void PrefixCache::discard(const Prefix & prefix, int32_t first) {
    const Pool & pool = tables_.pool();
    std::vector<int32_t> cached;
    std::vector<const Node *> known;
    const Node * node = nullptr;
    uint64_t hash = 0;
    for (int32_t i = 0; i < prefix.length() / pool.block_size(); ++i) {
        const std::string key = prefix.block_key(i, pool.block_size());
        hash = tree_.hash_after(hash, key);
        node = i == 0 || node != nullptr ? tree_.find(node, hash, key) : nullptr;
        if (i >= first && node != nullptr && node->block >= 0 && pool.fill(node->block) == 0) {
            cached.push_back(node->block);
        }
        if (i >= first && node != nullptr && swap_) {
            known.push_back(node);
        }
    }
    // From the head, because dropping a node may free those before it, but never one after it.
    for (const Node * dropped : known) {
        swap_->drop_from_host(*dropped);
    }
    for (const int32_t block : cached) {
        forget(block);
    }
}

void PrefixCache::purge(const Prefix & prefix, std::optional<int32_t> sequence) noexcept {
    if (sequence) {
        withdraw(*sequence);
    }
    try_or_skip([&] { discard(prefix, 0); });
}

// From the tail to the head, so that eviction spares the part of a prefix that others are likeliest to share.
void PrefixCache::rewind(int32_t sequence, int32_t blocks) noexcept {
    const auto found = published_.find(sequence);
    if (found == published_.end()) {
        return;
    }
    Node * kept = found->second;
    for (; kept != nullptr && kept->blocks > blocks; kept = kept->parent) {
        if (kept->block >= 0) {
            tables_.pool_.touch(kept->block);
        }
    }
    PrefixTree::hold(kept);
    tree_.let_go(std::exchange(found->second, kept));
    if (kept == nullptr) {
        published_.erase(found);
    }
}

void PrefixCache::make_room(int64_t blocks) noexcept {
    const Pool & pool = tables_.pool();
    while (pool.free_blocks() < blocks && pool.cached_blocks() > 0) {
        Node & node = *by_block_[pool.oldest_cached()];
        if (swap_) {
            try_or_skip([&] { swap_->swap_out(node); });
        }
        unbind(node);
    }
}

void PrefixCache::save() const {
    if (!swap_ || !swap_->has_store()) {
        return;
    }
    std::vector<const Node *> in_pool;
    std::remove_copy(by_block_.begin(), by_block_.end(), std::back_inserter(in_pool), nullptr);
    swap_->save(std::move(in_pool));
}

void PrefixCache::bind(Node & node, int32_t block) {
    by_block_.resize(std::max<size_t>(by_block_.size(), block + 1));
    by_block_[block] = &node;
    node.block = block;
    PrefixTree::hold(&node);
    tables_.pool_.pin(block);
}

void PrefixCache::unbind(Node & node) noexcept {
    tables_.pool_.unpin(node.block);
    by_block_[std::exchange(node.block, -1)] = nullptr;
    tree_.let_go(&node);
}

} // namespace ggml_paged
