// The interface between the scheduling policy and the KV cache.
#pragma once

#include "cpp/cache/tables.h"
#include "cpp/scheduler/request.h"

#include <optional>

namespace ggml_paged {

// A start describes how a waiting request would be admitted now: what KV it could reuse, and what it would need.
struct Start {
    int32_t tokens = 0;             // leading tokens whose KV can be reused
    std::optional<int32_t> fork_of; // the sequence that has that KV, if it does not come from the prefix cache
    int64_t blocks = 0;             // free or cached blocks that it takes to hold all of the request's tokens
    bool shares = false;            // The request could reuse blocks that a running request computes.
    bool waits = false;             // The request should wait, because another is about to compute more of its tokens.
    bool has_sequence = true;       // A sequence id is free for the request.
};

// The Planner sees the requests' KV only through this interface. SequenceManager implements it for the C API and the
// engine, and cpp/server for llama-server's slots.
class KvManager {
public:
    KvManager() = default;
    KvManager(const KvManager &) = delete;
    KvManager & operator=(const KvManager &) = delete;
    virtual ~KvManager() = default;

    // Returns the number of blocks that are free or cached.
    virtual int64_t available_blocks() const = 0;

    // Returns how many available blocks a running request needs for `tokens` more tokens.
    virtual int64_t blocks_for(const Request & request, int32_t tokens) const = 0;

    // Returns how many draft tokens could follow the request's last token in this step.
    virtual int32_t drafts_of(const Request & request) const = 0;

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

// Returns the start that reuses the longest prefix in the prefix cache.
GGML_PAGED_API Start start_from_index(const Tables & tables, const Request & request);

// Changes `start` to fork the first `tokens` of `sequence`, if that reuses more. Unlike the prefix cache, a fork also
// reuses the tokens of a partly filled block.
GGML_PAGED_API void consider_fork(const Tables & tables, const Request & request, int32_t sequence, int32_t tokens,
                                  Start & start);

} // namespace ggml_paged
