#pragma once

#include "cpp/cache/tables.h"
#include "cpp/scheduler/request.h"

#include <optional>

namespace ggml_paged {

// How a waiting request would start.
struct Start {
    int32_t tokens = 0; // that need no computing
    std::optional<int32_t> fork_of;
    int64_t blocks = 0;  // of the available ones, to hold all its tokens
    bool shares = false; // it could take what a running request computes
    bool waits = false;  // for one that is about to compute more of its tokens
    bool has_sequence = true;
};

// What a Planner needs of whoever holds the requests' KV.
class Runtime {
public:
    Runtime() = default;
    Runtime(const Runtime &) = delete;
    Runtime & operator=(const Runtime &) = delete;
    virtual ~Runtime() = default;

    // Free or cached.
    virtual int64_t available_blocks() const = 0;

    // Of those, what a running request needs for that many more tokens.
    virtual int64_t blocks_for(const Request & request, int32_t tokens) const = 0;

    // The guesses that could follow its last token in this step.
    virtual int32_t drafts_of(const Request & request) const = 0;

    virtual Start find_start(const Request & request) const = 0;

    // Sets the request's `sequence` and `computed`, which may be less than was found.
    virtual void start(Request & request, const Start & start) = 0;

    // Takes the request's blocks back.
    virtual void stop(Request & request) = 0;

    // Lets go of some KV that no running request needs. False if there is none.
    virtual bool evict_kept_request() = 0;
};

// The longest start that the prefix index offers.
GGML_PAGED_API Start start_from_index(const Tables & tables, const Request & request);

// Takes the first `tokens` of a sequence instead, if that is more. It has those of a last, unfilled block too.
GGML_PAGED_API void consider_fork(const Tables & tables, const Request & request, int32_t sequence, int32_t tokens,
                                  Start & start);

} // namespace ggml_paged
