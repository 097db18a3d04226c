// What happens to a request's KV in the cache: it is found, started from, published, and left to later requests. The C
// API, the engine and llama-server all go through this class.
//
// The prefix index keeps KV in three forms. Whole blocks are published as they are computed, and stay in the pool until
// their room is needed. A sliding window or a recurrent state ("state") is copied into a snapshot at chosen points. A
// cache that cannot be divided into blocks is copied whole, as a sequence snapshot, when it is evicted.
#pragma once

#include "cpp/cache/coordinator.h"
#include "cpp/scheduler/request.h"

namespace ggml_paged {

// A start describes how a waiting request would be admitted now: what KV it could reuse, and what it would need.
struct Start : Hit {
    bool can_follow = false;  // The request could reuse blocks that a running request has yet to compute.
    bool waits = false;       // The request should wait, because another is about to compute more of its tokens.
    bool has_sequence = true; // A sequence id is free for the request.
    bool restores = false;    // The KV is copied back whole, so all its blocks must have memory at once.
};

class GGML_PAGED_CLASS_API KvManager {
public:
    // No request reuses or publishes any KV unless `shares` is set. A chunk has at most `batch_tokens`.
    KvManager(Coordinator cache, int32_t batch_tokens, bool shares);

    Coordinator & cache() { return cache_; }
    const Coordinator & cache() const { return cache_; }
    bool shares() const { return shares_; }

    // Returns the start that reuses the longest prefix in the index, of at most `max_tokens`.
    Start find(const Request & request, int32_t max_tokens = INT32_MAX) const;

    // Gives the request's sequence the KV of `start`, or less if a block or a snapshot cannot be had. The sequence must
    // be empty, unless it is itself `start.fork_of`. What the request computes enters the index only if `publishes`.
    void start(Request & request, const Start & start, bool publishes = true);

    // Starts a request from its first token, so that the caller can copy keys at each of these points, where a chunk
    // will end. The request publishes nothing.
    void start_recomputing(Request & request, std::vector<int32_t> points);

    // Records that the request's sequence holds `computed` tokens, none of which may still be rolled back. Publishes
    // the blocks that they complete, and takes any snapshot that is due.
    void advance(Request & request, int32_t computed) noexcept;

    // Releases a running request's sequence. With `keeps_kv`, the request can later resume from what the index still
    // has.
    void stop(Request & request, bool keeps_kv = true);

    // Call it as a request ends. It leaves a snapshot for a chat's next turn, or removes all that a private request has
    // left in the index. A running request's sequence stays as it is.
    void finish(const Request & request);

    // Releases a sequence that holds the first tokens of `prefix`, and leaves its KV to later requests.
    void evict(int32_t sequence, const Prefix & prefix);

private:
    void take_last_snapshot(const Request & request) noexcept;

    Coordinator cache_;
    int32_t batch_tokens_;
    bool shares_;
};

} // namespace ggml_paged
