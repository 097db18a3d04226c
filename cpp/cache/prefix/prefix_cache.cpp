#include "cpp/cache/prefix/prefix_cache.h"

#include "cpp/cache/tables.h"
#include "cpp/common/error.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {
namespace {

// A walk follows a prefix down the tree, one block at a time.
struct Walk {
    const PrefixTree::Node * node = nullptr; // null once the prefix has left the tree
    uint64_t hash = 0;                       // valid even then, since the store may still have the block
    bool started = false;

    void step(const PrefixTree & tree, const std::string & key) {
        hash = tree.hash_after(hash, key);
        node = !started || node != nullptr ? tree.find(node, hash, key) : nullptr;
        started = true;
    }
};

} // namespace

Swap & PrefixCache::set_swap(const ggml_paged_swap_params & params, std::shared_ptr<StoreFolder> folder) {
    swap_ = std::make_unique<Swap>(params, std::move(folder), block_size(), tree_, warnings_);
    return *swap_;
}

void PrefixCache::set_snapshots(std::unique_ptr<SequenceState> state, int64_t max_bytes) {
    snapshots_ = state ? std::make_unique<Snapshots>(*this, std::move(state), max_bytes) : nullptr;
}

void PrefixCache::set_sequence_snapshots(std::unique_ptr<SequenceState> memory, int64_t max_bytes, int32_t max_length) {
    sequence_snapshots_ = std::make_unique<SequenceSnapshots>(*this, std::move(memory), max_bytes, max_length);
}

int32_t PrefixCache::block_size() const {
    return tables_.pool().block_size();
}

void PrefixCache::add_to(ggml_paged_cache_stats & stats) const {
    if (swap_) {
        swap_->add_to(stats);
    }
    if (sequence_snapshots_) {
        sequence_snapshots_->add_to(stats);
    }
    stats.swap_failures = warnings_.count();
    stats.snapshots = snapshots_ ? snapshots_->count() : 0;
    stats.snapshot_bytes = snapshots_ ? snapshots_->bytes() : 0;
}

// Returns the node of the last of the prefix's first `blocks` blocks that the tree has, or null if it has none.
const PrefixTree::Node * PrefixCache::deepest_node(const Prefix & prefix, int32_t blocks) const {
    const Node * deepest = nullptr;
    Walk walk;
    for (int32_t i = 0; i < blocks; ++i) {
        walk.step(tree_, prefix.block_key(i, block_size()));
        if (walk.node == nullptr) {
            break;
        }
        deepest = walk.node;
    }
    return deepest;
}

int32_t PrefixCache::known_blocks(const Prefix & prefix, int32_t blocks) const {
    const Node * node = deepest_node(prefix, blocks);
    return node != nullptr ? node->blocks : 0;
}

int32_t PrefixCache::block_of(const Prefix & prefix, int32_t index) const {
    const Node * node = deepest_node(prefix, index + 1);
    return node != nullptr && node->blocks == index + 1 ? node->block : -1;
}

std::vector<PrefixCache::Location> PrefixCache::locate(const Prefix & prefix, int32_t blocks) const {
    const Pool & pool = tables_.pool();
    std::vector<Location> locations;
    Walk walk;
    for (int32_t i = 0; i < blocks; ++i) {
        walk.step(tree_, prefix.block_key(i, pool.block_size()));
        const Node * node = walk.node;
        if (node != nullptr && node->block >= 0) {
            locations.push_back(pool.fill(node->block) > 0 ? Location::in_use : Location::cached);
        } else if (swap_ && swap_->has(walk.hash)) {
            locations.push_back(Location::swapped);
        } else if (tables_.window() > 0) {
            locations.push_back(Location::nowhere);
        } else {
            break;
        }
    }
    return locations;
}

bool PrefixCache::can_resume(const std::vector<Location> & locations, int32_t blocks) const {
    if (static_cast<size_t>(blocks) > locations.size()) {
        return false;
    }
    const int32_t first = tables_.first_block_needed(blocks * tables_.pool().block_size());
    return std::count(locations.begin() + first, locations.begin() + blocks, Location::nowhere) == 0;
}

int32_t PrefixCache::attach(int32_t sequence, const Prefix & prefix, int32_t blocks) {
    const int32_t block_size = tables_.pool().block_size();
    const int32_t first = tables_.first_block_needed(blocks * block_size);
    int32_t attached = 0;
    bool swaps_in = false;
    try {
        for (Node *& last = published_[sequence]; attached < blocks; ++attached) {
            last = tree_.descend(last, prefix.block_key(attached, block_size), prefix.storable);
            if (attached >= first && last->block < 0 && !std::exchange(swaps_in, true)) {
                announce_evictions(blocks - attached);
            }
            if (attached >= first && !ensure_in_pool(*last)) {
                break;
            }
            tables_.attach(sequence, attached >= first ? last->block : -1,
                           &prefix.tokens[static_cast<size_t>(attached) * block_size]);
        }
    } catch (...) {
        tables_.release(sequence);
        throw;
    }
    // Under a sliding window, a shorter prefix would need blocks that the loop skipped.
    if (attached < blocks && first > 0) {
        tables_.release(sequence);
        return 0;
    }
    rewind(sequence, attached);
    return attached;
}

// Swaps the node's block in, unless the pool has it. Returns false if the block cannot be had.
bool PrefixCache::ensure_in_pool(Node & node) {
    if (node.block >= 0 || !swap_ || !swap_->has(node.hash)) {
        return node.block >= 0;
    }
    // Fetch the KV before evicting, because an eviction could push this very block out of its tier.
    const std::optional<std::string> content = swap_->fetch(node);
    if (!content) {
        return false;
    }
    evict_until_free(1);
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
            if (try_bind(*last, tables_.whole_block(sequence, i))) {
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

// Makes `block` the node's block. Returns false if the block cannot be published, or the node has one that is in use.
bool PrefixCache::try_bind(Node & node, int32_t block) {
    if (block < 0 || tables_.pool().is_pinned(block)) {
        return false;
    }
    // If a cached block has the same KV, the new block replaces it, which frees the cached block.
    if (node.block >= 0 && tables_.pool().fill(node.block) == 0) {
        unbind(node);
    }
    if (node.block >= 0) {
        return false;
    }
    bind(node, block);
    return true;
}

void PrefixCache::unpublish(int32_t sequence) noexcept {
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

void PrefixCache::rebind(int32_t from, int32_t to) {
    if (tables_.pool().is_pinned(from)) {
        by_block_.resize(std::max<size_t>(by_block_.size(), to + 1));
        by_block_[to] = std::exchange(by_block_[from], nullptr);
        by_block_[to]->block = to;
        tables_.pool_.move_pin(from, to);
    }
}

void PrefixCache::discard(const Prefix & prefix, int32_t spared) {
    if (snapshots_) {
        snapshots_->discard(prefix, spared);
    }
    if (sequence_snapshots_) {
        sequence_snapshots_->discard(prefix, spared);
    }
    const Pool & pool = tables_.pool();
    const int32_t first = spared / pool.block_size();
    std::vector<int32_t> cached;
    std::vector<const Node *> known;
    Walk walk;
    for (int32_t i = 0; i < prefix.length() / pool.block_size(); ++i) {
        walk.step(tree_, prefix.block_key(i, pool.block_size()));
        const Node * node = walk.node;
        if (i >= first && node != nullptr && node->block >= 0 && pool.fill(node->block) == 0) {
            cached.push_back(node->block);
        }
        if (i >= first && node != nullptr && swap_) {
            known.push_back(node);
        }
    }
    // Start at the head, because dropping a node may free its ancestors, but never its descendants.
    for (const Node * dropped : known) {
        swap_->drop_from_host(*dropped);
    }
    for (const int32_t block : cached) {
        forget(block);
    }
}

void PrefixCache::erase(const Prefix & prefix, int32_t spared) {
    discard(prefix, spared);
    if (sequence_snapshots_) {
        sequence_snapshots_->erase(prefix, spared);
    }
    Store * store = swap_ && prefix.storable ? swap_->store() : nullptr;
    uint64_t hash = 0;
    for (int32_t first = 0; store != nullptr && first <= prefix.length(); first += block_size()) {
        const int32_t end = std::min(first + block_size(), prefix.length() + 1);
        for (int32_t length = std::max(first, spared + 1); snapshots_ && length < end; ++length) {
            snapshots_->erase(hash, prefix.key_of(first, length));
        }
        if (end <= prefix.length()) {
            hash = tree_.hash_after(hash, prefix.key_of(first, end));
            if (end > spared) {
                store->remove_block(hash);
            }
        }
    }
}

void PrefixCache::purge(const Prefix & prefix, std::optional<int32_t> sequence) noexcept {
    if (sequence) {
        unpublish(*sequence);
    }
    try_or_skip([&] { discard(prefix, 0); });
}

// The blocks join the LRU queue tail first, so that eviction spares the head of a prefix, which is likeliest to be
// shared.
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
    PrefixTree::retain(kept);
    tree_.release(std::exchange(found->second, kept));
    if (kept == nullptr) {
        published_.erase(found);
    }
}

// Tells the tables which blocks will be swapped out on the way to that many free blocks, if there are several.
void PrefixCache::announce_evictions(int64_t free_blocks) noexcept {
    const Pool & pool = tables_.pool();
    int64_t evictions = std::min<int64_t>(free_blocks - pool.free_blocks(), pool.cached_blocks());
    if (!swap_ || evictions < 2) {
        return;
    }
    try_or_skip([&] {
        std::vector<int32_t> blocks;
        for (int32_t block = pool.oldest_cached(); evictions > 0; block = pool.next_cached(block), --evictions) {
            if (!swap_->has(by_block_[block]->hash)) {
                blocks.push_back(block);
            }
        }
        tables_.will_read(blocks);
    });
}

void PrefixCache::evict_until_free(int64_t blocks) noexcept {
    const Pool & pool = tables_.pool();
    announce_evictions(blocks);
    while (pool.free_blocks() < blocks && pool.cached_blocks() > 0) {
        evict(*by_block_[pool.oldest_cached()]);
    }
}

// Frees a cached block. Its KV is swapped out first if a tier takes it, and otherwise must be recomputed when needed.
void PrefixCache::evict(Node & node) noexcept {
    if (swap_) {
        try_or_skip([&] { swap_->swap_out(node); });
    }
    unbind(node);
}

void PrefixCache::save(int64_t max_bytes) const {
    if (sequence_snapshots_) {
        sequence_snapshots_->save(max_bytes);
    }
    std::vector<const Node *> in_pool;
    std::remove_copy(by_block_.begin(), by_block_.end(), std::back_inserter(in_pool), nullptr);
    swap_->save(std::move(in_pool), max_bytes);
}

void PrefixCache::bind(Node & node, int32_t block) {
    by_block_.resize(std::max<size_t>(by_block_.size(), block + 1));
    by_block_[block] = &node;
    node.block = block;
    PrefixTree::retain(&node);
    tables_.pool_.pin(block);
}

void PrefixCache::unbind(Node & node) noexcept {
    tables_.pool_.unpin(node.block);
    by_block_[std::exchange(node.block, -1)] = nullptr;
    tree_.release(&node);
}

} // namespace ggml_paged
