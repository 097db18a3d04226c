// Snapshots of sliding-window and recurrent state, which hang on the prefix tree.
#pragma once

#include "cpp/cache/lru.h"
#include "cpp/cache/prefix/prefix.h"
#include "cpp/cache/prefix/prefix_tree.h"
#include "cpp/cache/sequence_state.h"
#include "cpp/common/export.h"

#include <functional>
#include <memory>

namespace ggml_paged {

class PrefixCache;
class Store;

// A snapshot may be taken after any token. It hangs on the node of the last whole block before that point, and is keyed
// by the tokens that follow the block. Snapshots share one byte budget in host memory, and are evicted in LRU order, to
// the store if there is one.
class GGML_PAGED_CLASS_API Snapshots {
public:
    using Content = std::shared_ptr<const std::string>;

    // `index` owns this object.
    Snapshots(PrefixCache & index, std::unique_ptr<SequenceState> state, int64_t max_bytes);
    Snapshots(const Snapshots &) = delete;
    Snapshots & operator=(const Snapshots &) = delete;
    ~Snapshots();

    SequenceState & state() const { return *state_; }
    int64_t count() const { return static_cast<int64_t>(held_.entries().size()); }
    int64_t bytes() const { return held_.bytes(); }
    int64_t max_bytes() const { return max_bytes_; }

    // Returns the greatest length, of at most `max_length`, that has a snapshot and that `accepts`. Returns 0 if there
    // is none. Only `fetch` confirms that the snapshot is of this prefix.
    int32_t longest(const Prefix & prefix, int32_t max_length, const std::function<bool(int32_t)> & accepts) const;

    // Returns the snapshot of the prefix's first `length` tokens, or null if there is none.
    Content fetch(const Prefix & prefix, int32_t length);

    // Takes a snapshot of a sequence that holds exactly the prefix's first `length` tokens, unless there is one.
    void take(int32_t sequence, const Prefix & prefix, int32_t length);

    // Drops the prefix's snapshots of more than `spared` tokens from host memory.
    void discard(const Prefix & prefix, int32_t spared);

    // Names a snapshot by the hash of its last whole block, which is 0 if it has none, and the key of its other tokens.
    std::string name_of(uint64_t node_hash, const std::string & tail_key) const;

    // Writes the most recently used snapshots to the store, up to half of its size. Returns their bytes.
    int64_t save();

private:
    // A place is a point of a prefix. It keeps its node in the tree.
    struct Place {
        std::shared_ptr<PrefixTree::Node> node; // null before the end of the first block
        std::string tail_key;
        bool storable;

        bool operator==(const Place & other) const { return node == other.node && tail_key == other.tail_key; }
    };

    struct Snapshot {
        Place place;
        Content content;
    };

    Store * store() const;
    Place place_of(const Prefix & prefix, int32_t length);
    std::string node_name(uint64_t node_hash) const;
    std::string name_of(const Place & place) const;
    std::string store_key(const Place & place) const;
    Content find_in_host(const Place & place);
    bool make_room(int64_t bytes);
    void write_to_store(const std::string & name, const Snapshot & snapshot);

    PrefixCache & index_;
    std::unique_ptr<SequenceState> state_;
    std::string state_id_;
    int64_t max_bytes_;
    Lru<std::string, Snapshot> held_; // by name, as in the store
};

} // namespace ggml_paged
