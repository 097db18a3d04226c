#include "cpp/cache/prefix/snapshots.h"

#include "cpp/cache/prefix/prefix_cache.h"
#include "cpp/common/hash.h"

#include <algorithm>
#include <vector>

namespace ggml_paged {
namespace {

// This estimates what the allocator takes for a snapshot's entries in the maps.
constexpr int64_t entry_bytes = 1024;

// This much of the index lies outside the budget, so that a budget of n snapshots holds n, however small they are.
constexpr int64_t free_index_bytes = 1 << 20;

} // namespace

Snapshots::Snapshots(PrefixCache & index, std::unique_ptr<SequenceState> state, int64_t max_bytes)
    : index_(index), state_(std::move(state)), state_id_(state_->id()), max_bytes_(max_bytes) {}

Snapshots::~Snapshots() {
    for (const auto & entry : in_host_.entries()) {
        nodes_.remove(entry.value.place.node.get());
    }
}

int64_t Snapshots::bytes() const {
    return in_host_.bytes() + std::max<int64_t>(0, nodes_.bytes() + count() * entry_bytes - free_index_bytes);
}

Store * Snapshots::store() const {
    return index_.swap() != nullptr ? index_.swap()->store() : nullptr;
}

int64_t Snapshots::store_share() const {
    return store() != nullptr ? store()->folder()->max_bytes() / 2 : 0;
}

Snapshots::Place Snapshots::place_of(const Prefix & prefix, int32_t length) {
    PrefixTree & tree = index_.tree();
    const int32_t block_size = index_.block_size();
    PrefixTree::Node * node = nullptr;
    try {
        for (int32_t i = 0; i < length / block_size; ++i) {
            node = tree.descend(node, prefix.block_key(i, block_size), prefix.storable);
        }
    } catch (...) {
        tree.release(node);
        throw;
    }
    std::shared_ptr<PrefixTree::Node> held(node, [&tree](PrefixTree::Node * released) { tree.release(released); });
    return {std::move(held), prefix.key_of(length / block_size * block_size, length), prefix.storable};
}

// The names of all the snapshots that hang on one node start with this.
std::string Snapshots::node_name(uint64_t node_hash) const {
    return hexadecimal(hash_bytes(node_hash, state_id_.data(), state_id_.size())) + "-";
}

std::string Snapshots::name_of(uint64_t node_hash, const std::string & tail_key) const {
    return node_name(node_hash) + hexadecimal(hash_bytes(node_hash, tail_key.data(), tail_key.size()));
}

std::string Snapshots::name_of(const Place & place) const {
    return name_of(place.node ? place.node->hash : 0, place.tail_key);
}

std::string Snapshots::store_key(const Place & place) const {
    return PrefixTree::chained_key(place.node.get(), place.tail_key) + state_id_;
}

// Calls `visit` with the length and the name of each snapshot, from the longest down, until it returns true. Returns
// that snapshot's length, or 0.
template <typename Visit>
int32_t Snapshots::find_last(const Prefix & prefix, int32_t max_length, const Visit & visit) const {
    const Store * on_disk = prefix.storable ? store() : nullptr;
    const int32_t block_size = index_.block_size();
    std::vector<uint64_t> hashes = {0}; // [whole blocks]
    for (int32_t i = 0; i < max_length / block_size; ++i) {
        hashes.push_back(index_.tree().hash_after(hashes.back(), prefix.block_key(i, block_size)));
    }
    for (int32_t blocks = max_length / block_size; blocks >= 0; --blocks) {
        const std::string start = node_name(hashes[blocks]);
        if (!in_host_.has_key_starting_with(start) &&
            (on_disk == nullptr || !on_disk->has_snapshot_starting_with(start))) {
            continue;
        }
        const int32_t first = blocks * block_size;
        for (int32_t length = std::min(max_length, first + block_size - 1); length >= std::max(first, 1); --length) {
            const std::string name = name_of(hashes[blocks], prefix.key_of(first, length));
            if ((in_host_.has(name) || (on_disk != nullptr && on_disk->has_snapshot(name))) && visit(length, name)) {
                return length;
            }
        }
    }
    return 0;
}

int32_t Snapshots::longest(const Prefix & prefix, int32_t max_length,
                           const std::function<bool(int32_t)> & accepts) const {
    return find_last(prefix, max_length, [&](int32_t length, const std::string &) { return accepts(length); });
}

// The path's files are marked as used, so that the store does not evict them in favour of blocks.
SnapshotRanking::Path Snapshots::path_to(const Prefix & prefix, int32_t length) {
    SnapshotRanking::Path path;
    find_last(prefix, length, [&](int32_t tokens, const std::string & name) {
        if (ranking_.has(name, tokens)) {
            path.push_back(name);
        }
        if (store() != nullptr) {
            store()->touch_snapshot(name);
        }
        return false;
    });
    std::reverse(path.begin(), path.end());
    return path;
}

// A lookup counts as a use in the LRU order.
Snapshots::Content Snapshots::find_in_host(const Place & place) {
    const auto * entry = in_host_.use(name_of(place));
    return entry != nullptr && entry->value.place == place ? entry->value.content : nullptr;
}

Snapshots::Content Snapshots::fetch(const Prefix & prefix, int32_t length) {
    const Place place = place_of(prefix, length);
    const std::string name = name_of(place);
    Content content = find_in_host(place);
    if (!content) {
        std::optional<std::string> read =
            store() != nullptr ? store()->read_snapshot(name, store_key(place)) : std::nullopt;
        if (!read) {
            return nullptr;
        }
        content = std::make_shared<const std::string>(std::move(*read));
        add_to_host(name, {place, content}, length, static_cast<int64_t>(content->size()));
        in_store_.add({name, {}, static_cast<int64_t>(content->size())});
    }
    ranking_.on_hit(path_to(prefix, length));
    keep_to_budget();
    return content;
}

// A new snapshot competes for room before it is copied. So the budget holds even for a moment, and a snapshot that
// loses costs no copy.
void Snapshots::take(int32_t sequence, const Prefix & prefix, int32_t length, const Forecast & forecast) {
    const Place place = place_of(prefix, length);
    const std::string name = name_of(place);
    const auto rank = [&] { ranking_.on_reach(path_to(prefix, length), forecast, max_bytes_ + store_share()); };
    if (find_in_host(place)) {
        rank();
        return;
    }
    const size_t bytes = state_->size(sequence);
    if (static_cast<int64_t>(bytes) > max_bytes_) {
        return;
    }
    const auto content = std::make_shared<std::string>();
    add_to_host(name, {place, content}, length, static_cast<int64_t>(bytes));
    try {
        rank();
        keep_to_budget();
        content->resize(in_host_.has(name) ? bytes : 0);
    } catch (...) {
        remove_from_host(name);
        throw;
    }
    if (!content->empty() && !state_->read(sequence, content->data())) {
        remove_from_host(name);
        index_.warnings().add("a snapshot could not be taken");
    }
}

// Any other snapshot of this name is replaced: two prefixes then have the same hash.
void Snapshots::add_to_host(const std::string & name, Snapshot snapshot, int32_t length, int64_t bytes) {
    remove_from_host(name);
    PrefixTree::Node * node = snapshot.place.node.get();
    in_host_.add({name, std::move(snapshot), bytes});
    nodes_.add(node);
    try {
        if (!ranking_.has(name, length)) {
            ranking_.add(name, length, std::max<int64_t>(bytes, 1));
        }
    } catch (...) {
        remove_from_host(name);
        throw;
    }
}

void Snapshots::remove_from_host(const std::string & name) noexcept {
    if (const auto * entry = in_host_.find(name)) {
        nodes_.remove(entry->value.place.node.get());
        if (!in_store_.has(name)) {
            ranking_.remove(name);
        }
        in_host_.remove(name);
    }
}

void Snapshots::drop(const std::string & name) {
    if (store() != nullptr) {
        store()->remove_snapshot(name);
    }
    in_store_.remove(name);
    ranking_.remove(name);
    remove_from_host(name);
}

// A snapshot that may not be stored makes way like the others, but is lost. One with no content is still to be copied.
void Snapshots::keep_to_budget() {
    while (bytes() > max_bytes_) {
        const auto & [oldest, snapshot, size] = in_host_.entries().front();
        const std::string name = oldest;
        const bool has_room = in_store_.has(name) || in_store_.bytes() <= std::max<int64_t>(store_share() - size, 0);
        const bool is_storable = snapshot.place.storable && !snapshot.content->empty();
        if (store() != nullptr && (!is_storable || (has_room && try_write_to_store(name)))) {
            remove_from_host(name);
        } else {
            drop(std::string(ranking_.least()));
        }
    }
}

bool Snapshots::try_write_to_store(const std::string & name) {
    const auto & [key, snapshot, size] = *in_host_.find(name);
    if (!store()->touch_snapshot(name)) {
        store()->write_snapshot(name, store_key(snapshot.place), *snapshot.content);
    }
    if (!store()->has_snapshot(name)) {
        return false;
    }
    in_store_.add({name, {}, size});
    return true;
}

void Snapshots::discard(const Prefix & prefix, int32_t spared) {
    find_last(prefix, prefix.length(), [&](int32_t length, const std::string & name) {
        if (length > spared) {
            remove_from_host(name);
        }
        return length <= spared;
    });
}

void Snapshots::erase(uint64_t node_hash, const std::string & tail_key) {
    drop(name_of(node_hash, tail_key));
}

// The files that stay are marked as used before any is written, so that a write evicts none of them.
int64_t Snapshots::save() {
    SnapshotRanking best(ranking_);
    for (const auto & [name, snapshot, bytes] : in_host_.entries()) {
        if (!snapshot.place.storable) {
            best.remove(name);
        }
    }
    while (best.bytes() > store_share()) {
        best.remove(std::string(best.least()));
    }
    const int64_t saved = best.bytes();
    std::vector<std::string> unwritten;
    for (; best.bytes() > 0; best.remove(std::string(best.least()))) {
        if (!store()->touch_snapshot(best.least()) && in_host_.has(best.least())) {
            unwritten.push_back(best.least());
        }
    }
    for (const std::string & name : unwritten) {
        try_write_to_store(name);
    }
    return saved;
}

} // namespace ggml_paged
