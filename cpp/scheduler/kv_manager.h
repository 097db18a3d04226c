// The interface between the scheduling policy and the KV cache.
#pragma once

#include "cpp/cache/coordinator.h"
#include "cpp/scheduler/request.h"

namespace ggml_paged {

// A start describes how a waiting request would be admitted now: what KV it could reuse, and what it would need.
struct Start : Hit {
    bool shares = false;      // The request could reuse blocks that a running request computes.
    bool waits = false;       // The request should wait, because another is about to compute more of its tokens.
    bool has_sequence = true; // A sequence id is free for the request.
    bool restores = false;    // The KV is copied back whole, so all its blocks must have memory at once.
};

// The Planner sees the requests' KV only through this interface. SequenceManager implements it for the C API and the
// engine, and cpp/server for llama-server's slots.
class KvManager {
public:
    KvManager() = default;
    KvManager(const KvManager &) = delete;
    KvManager & operator=(const KvManager &) = delete;
    virtual ~KvManager() = default;

    // Returns the cache whose pools' memory the Planner must commit, or null if the blocks are only counted.
    virtual Coordinator * cache() { return nullptr; }

    // Returns the number of blocks that are free or cached.
    virtual int64_t available_blocks() const = 0;

    // Returns how many available blocks a running request needs for `tokens` more tokens.
    virtual int64_t blocks_for(const Request & request, int32_t tokens) const = 0;

    // Returns how many draft tokens could follow the request's last token in this step.
    virtual int32_t drafts_of(const Request & request) const = 0;

    // Returns the most tokens that the next step may have, whatever the blocks allow.
    virtual int32_t max_step_tokens() const { return INT32_MAX; }

    virtual Start find_start(const Request & request) const = 0;

    // Gives the request the KV that find_start found, and sets its `sequence` and `computed`. `computed` is less than
    // `start.tokens` if a block cannot be swapped in.
    virtual void start(Request & request, const Start & start) = 0;

    // Releases the blocks of a running request that goes back to waiting, as on preemption.
    virtual void stop(Request & request) = 0;

    // Evicts the KV that was kept for one request that is not running: a finished request with `keep`, or in
    // llama-server an idle or waiting slot. Returns false if no such KV is left.
    virtual bool evict_kept_request() = 0;
};

// Returns the start that reuses the longest prefix in the index, of at most `max_tokens`.
GGML_PAGED_API Start start_from_index(const Coordinator & cache, const Request & request,
                                      int32_t max_tokens = INT32_MAX);

} // namespace ggml_paged
