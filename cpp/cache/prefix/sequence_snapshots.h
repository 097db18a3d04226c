// Snapshots of whole sequences, which take the place of cached blocks for a memory that cannot be divided into blocks.
#pragma once

#include "cpp/cache/lru.h"
#include "cpp/cache/sequence_state.h"
#include "cpp/common/export.h"
#include "ggml_paged/cache.h"

#include <map>
#include <memory>

namespace ggml_paged {

class PrefixCache;
class Store;

// A whole sequence is costly to copy, so its snapshot is taken only as the KV leaves the model's memory. The snapshot
// serves any prompt that starts as it does: it is restored, and then cut back. A sliding window or a recurrent state
// cannot be cut back, and is replaced from the index's ordinary Snapshots.
//
// These snapshots have a byte budget in host memory, and are evicted in LRU order, to the store if there is one.
class GGML_PAGED_CLASS_API SequenceSnapshots {
public:
    struct Match {
        std::string name;
        int32_t length = 0; // The snapshot has this many tokens,
        int32_t tokens = 0; // and decoding can resume after this many of them.
    };

    // `index` owns this object, and has its Snapshots and any store already. `memory` copies all of a sequence. A
    // snapshot of more than `max_length` tokens would not fit that memory, and is never used.
    SequenceSnapshots(PrefixCache & index, std::unique_ptr<SequenceState> memory, int64_t max_bytes,
                      int32_t max_length);

    SequenceState & memory() const { return *memory_; }

    // These are the rules of llama-server's prompt cache. A snapshot of `length` tokens is worth restoring for its
    // first `common` tokens, and a sequence that is cut back to `kept` tokens is worth a snapshot first.
    static bool is_worth_restoring(int32_t common, int32_t length) { return 4 * int64_t{common} >= length; }
    static bool is_mostly_lost(int32_t kept, int32_t length) { return 2 * int64_t{kept} < length; }

    // Returns where decoding can resume in a copy of `length` tokens, whose first `common` are those of `prefix`.
    int32_t resumable_tokens(const Prefix & prefix, int32_t common, int32_t length) const;

    // Returns the shortest of the snapshots that serve the most of the prefix's first `max_tokens`.
    Match find(const Prefix & prefix, int32_t max_tokens) const;

    // Returns the most tokens that any snapshot has in common with the prefix.
    int32_t known_tokens(const Prefix & prefix) const;

    // Takes a snapshot of a sequence that holds exactly the prefix's first `length` tokens, unless one serves them all.
    void take(int32_t sequence, const Prefix & prefix, int32_t length);

    // Copies a snapshot into an empty sequence. Returns false if that fails, and the caller must then release it.
    bool restore(int32_t sequence, const Match & match);

    // Drops from host memory the snapshots that are a start of the prefix, and have more than `spared` tokens.
    void discard(const Prefix & prefix, int32_t spared);

    // Removes from host memory and the store every snapshot that has more of the prefix than its first `spared` tokens.
    void erase(const Prefix & prefix, int32_t spared);

    // Writes the most recently used snapshots to the store, up to `max_bytes`.
    void save(int64_t max_bytes);

    void add_to(ggml_paged_cache_stats & stats) const;

private:
    Store * store() const;
    bool has(const std::string & name) const;
    void drop_starts_of(const Prefix & prefix, int32_t above, int32_t below);
    void make_room(int64_t bytes);
    void write_to_store(const std::string & name, const std::string & content);
    void forget_lost_prefixes();

    PrefixCache & index_;
    std::unique_ptr<SequenceState> memory_;
    std::string name_start_; // All the names start with this, which stands for the memory's layout.
    int64_t max_bytes_;
    int32_t max_length_;
    std::map<std::string, Prefix> prefixes_; // [name] Each is that of a snapshot in host memory or in the store.
    Lru<std::string, std::string> in_host_;  // [name]
    int64_t bytes_out_ = 0;
    int64_t bytes_in_ = 0;
};

} // namespace ggml_paged
