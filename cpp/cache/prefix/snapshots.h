// Snapshots of sliding-window and recurrent state, which hang on the prefix tree.
#pragma once

#include "cpp/cache/lru.h"
#include "cpp/cache/prefix/prefix.h"
#include "cpp/cache/prefix/prefix_tree.h"
#include "cpp/cache/prefix/snapshot_ranking.h"
#include "cpp/cache/sequence_state.h"
#include "cpp/common/export.h"

#include <functional>
#include <memory>
#include <variant>

namespace ggml_paged {

class PrefixCache;
class Store;

// A snapshot may be taken after any token. It hangs on the node of the last whole block before that point, and is keyed
// by the tokens that follow the block. Snapshots have a byte budget in host memory, and half of any store. The least
// recently used move to the store while it has room. When both are full, the snapshot that is worth least is dropped.
class GGML_PAGED_CLASS_API Snapshots {
public:
    using Content = std::shared_ptr<const std::string>;

    // `index` owns this object.
    Snapshots(PrefixCache & index, std::unique_ptr<SequenceState> state, int64_t max_bytes);
    Snapshots(const Snapshots &) = delete;
    Snapshots & operator=(const Snapshots &) = delete;
    ~Snapshots();

    SequenceState & state() const { return *state_; }
    int64_t count() const { return static_cast<int64_t>(in_host_.entries().size()); }
    int64_t max_bytes() const { return max_bytes_; }

    // Returns the bytes that count towards the budget: the snapshots, and the part of the index that they keep alive.
    int64_t bytes() const;

    // Returns the greatest length, of at most `max_length`, that has a snapshot and that `accepts`. Returns 0 if there
    // is none. Only `fetch` confirms that the snapshot is of this prefix.
    int32_t longest(const Prefix & prefix, int32_t max_length, const std::function<bool(int32_t)> & accepts) const;

    // Returns the snapshot of the prefix's first `length` tokens, or null if there is none.
    Content fetch(const Prefix & prefix, int32_t length);

    // Takes a snapshot of a sequence that holds exactly the prefix's first `length` tokens, unless there is one, or the
    // budget is full of snapshots that are worth more.
    void take(int32_t sequence, const Prefix & prefix, int32_t length, const Forecast & forecast);

    // Drops the prefix's snapshots of more than `spared` tokens from host memory.
    void discard(const Prefix & prefix, int32_t spared);

    // Removes a snapshot from the store. It is named by the hash of its last whole block, which is 0 if it has none,
    // and the key of its other tokens.
    void erase(uint64_t node_hash, const std::string & tail_key);

    // Writes the snapshots that are worth most to the store, up to half of its size. Returns their bytes.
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
    int64_t store_share() const;
    Place place_of(const Prefix & prefix, int32_t length);
    SnapshotRanking::Path path_to(const Prefix & prefix, int32_t length);
    std::string node_name(uint64_t node_hash) const;
    std::string name_of(uint64_t node_hash, const std::string & tail_key) const;
    std::string name_of(const Place & place) const;
    std::string store_key(const Place & place) const;
    template <typename Visit>
    int32_t find_last(const Prefix & prefix, int32_t max_length, const Visit & visit) const;
    Content find_in_host(const Place & place);
    void add_to_host(const std::string & name, Snapshot snapshot, int32_t length, int64_t bytes);
    void remove_from_host(const std::string & name) noexcept;
    void drop(const std::string & name);
    void keep_to_budget();
    bool try_write_to_store(const std::string & name);

    PrefixCache & index_;
    std::unique_ptr<SequenceState> state_;
    std::string state_id_;
    int64_t max_bytes_;
    KeptNodes nodes_{KeptNodes::Keeper::snapshots};

    // These go by a snapshot's name, which is also that of its file. The ranking has the snapshots of both.
    Lru<std::string, Snapshot> in_host_;
    Lru<std::string, std::monostate> in_store_; // This leaves out the files that this object has never used.
    SnapshotRanking ranking_;
};

} // namespace ggml_paged
