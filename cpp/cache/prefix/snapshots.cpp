#include "cpp/cache/prefix/snapshots.h"

#include "cpp/cache/prefix/prefix_cache.h"
#include "cpp/common/hash.h"

#include <algorithm>
#include <vector>

namespace ggml_paged {

Snapshots::Snapshots(PrefixCache & index, std::unique_ptr<SequenceState> state, int64_t max_bytes)
    : index_(index), state_(std::move(state)), state_id_(state_->id()), max_bytes_(max_bytes) {}

Snapshots::~Snapshots() = default;

Store * Snapshots::store() const {
    return index_.swap() != nullptr ? index_.swap()->store() : nullptr;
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

int32_t Snapshots::longest(const Prefix & prefix, int32_t max_length,
                           const std::function<bool(int32_t)> & accepts) const {
    const Store * on_disk = prefix.storable ? store() : nullptr;
    const int32_t block_size = index_.block_size();
    std::vector<uint64_t> hashes = {0}; // [whole blocks]
    for (int32_t i = 0; i < max_length / block_size; ++i) {
        hashes.push_back(index_.tree().hash_after(hashes.back(), prefix.block_key(i, block_size)));
    }
    for (int32_t blocks = max_length / block_size; blocks >= 0; --blocks) {
        const std::string start = node_name(hashes[blocks]);
        if (!held_.has_key_starting_with(start) &&
            (on_disk == nullptr || !on_disk->has_snapshot_starting_with(start))) {
            continue;
        }
        const int32_t first = blocks * block_size;
        for (int32_t length = std::min(max_length, first + block_size - 1); length >= std::max(first, 1); --length) {
            const std::string name = name_of(hashes[blocks], prefix.key_of(first, length));
            if ((held_.has(name) || (on_disk != nullptr && on_disk->has_snapshot(name))) && accepts(length)) {
                return length;
            }
        }
    }
    return 0;
}

// A lookup counts as a use in the LRU order.
Snapshots::Content Snapshots::find_in_host(const Place & place) {
    const auto * entry = held_.use(name_of(place));
    return entry != nullptr && entry->value.place == place ? entry->value.content : nullptr;
}

Snapshots::Content Snapshots::fetch(const Prefix & prefix, int32_t length) {
    const Place place = place_of(prefix, length);
    if (Content content = find_in_host(place)) {
        return content;
    }
    const std::string name = name_of(place);
    std::optional<std::string> read =
        store() != nullptr ? store()->read_snapshot(name, store_key(place)) : std::nullopt;
    if (!read) {
        return nullptr;
    }
    Content content = std::make_shared<const std::string>(std::move(*read));
    if (const auto bytes = static_cast<int64_t>(content->size()); make_room(bytes)) {
        held_.add({name, {place, content}, bytes});
    }
    return content;
}

// Room is made before the copy, so that the budget holds even for a moment.
void Snapshots::take(int32_t sequence, const Prefix & prefix, int32_t length) {
    const Place place = place_of(prefix, length);
    if (find_in_host(place)) {
        return;
    }
    const size_t bytes = state_->size(sequence);
    if (!make_room(static_cast<int64_t>(bytes))) {
        return;
    }
    const auto content = std::make_shared<std::string>(bytes, '\0');
    if (state_->read(sequence, content->data())) {
        held_.add({name_of(place), {place, content}, static_cast<int64_t>(bytes)});
    } else {
        index_.warnings().add("a snapshot could not be taken");
    }
}

// Returns false, and evicts nothing, if the whole budget is too small.
bool Snapshots::make_room(int64_t bytes) {
    if (bytes > max_bytes_) {
        return false;
    }
    while (held_.bytes() > max_bytes_ - bytes) {
        const std::string name = held_.entries().front().key;
        write_to_store(name, held_.entries().front().value);
        held_.remove(name);
    }
    return true;
}

void Snapshots::write_to_store(const std::string & name, const Snapshot & snapshot) {
    if (store() != nullptr && snapshot.place.storable && !store()->touch_snapshot(name)) {
        store()->write_snapshot(name, store_key(snapshot.place), *snapshot.content);
    }
}

void Snapshots::discard(const Prefix & prefix, int32_t spared) {
    longest(prefix, prefix.length(), [&](int32_t length) {
        if (length > spared) {
            held_.remove(name_of(place_of(prefix, length)));
        }
        return length <= spared;
    });
}

int64_t Snapshots::save() {
    int64_t saved = 0;
    for (auto entry = held_.newest_within(store()->folder()->max_bytes() / 2); entry != held_.entries().end();
         ++entry) {
        write_to_store(entry->key, entry->value);
        saved += entry->bytes;
    }
    return saved;
}

} // namespace ggml_paged
