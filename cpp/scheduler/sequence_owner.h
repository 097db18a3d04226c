// The interface through which the Planner starts and stops requests.
#pragma once

#include "cpp/scheduler/kv_manager.h"

namespace ggml_paged {

// An owner decides which sequence of the cache a request runs in, and what the sequences keep between requests. It
// leaves all else to the KvManager. RequestSequences is the owner for the C API and the engine, and SlotScheduler for
// llama-server.
class SequenceOwner {
public:
    SequenceOwner() = default;
    SequenceOwner(const SequenceOwner &) = delete;
    SequenceOwner & operator=(const SequenceOwner &) = delete;
    virtual ~SequenceOwner() = default;

    virtual Start find_start(const Request & request) const = 0;

    // These call the KvManager's functions of the same names.
    virtual void start(Request & request, const Start & start) = 0;
    virtual void stop(Request & request) = 0;

    // Evicts the KV that was kept for one request that is not running: a finished request with `keep`, or in
    // llama-server an idle or waiting slot. Returns false if no such KV is left.
    virtual bool evict_kept_request() = 0;

    // Returns how many available blocks a running request needs for `tokens` more tokens.
    virtual int64_t blocks_for(const Request & request, int32_t tokens) const = 0;

    // Returns how many draft tokens could follow the request's last token in this step.
    virtual int32_t drafts_of(const Request & request) const = 0;
};

} // namespace ggml_paged
