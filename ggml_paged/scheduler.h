// Continuous batching over a cache. The scheduler knows tokens and blocks but no model, so any runtime can drive it:
//
//   ggml_paged_scheduler_next_step     decides the chunks of the next batch
//   ggml_paged_cache_append            for each chunk; then compute the batch
//   ggml_paged_scheduler_commit        with the tokens sampled
//   ggml_paged_scheduler_take_result   until there is none
#ifndef GGML_PAGED_SCHEDULER_H
#define GGML_PAGED_SCHEDULER_H

#include "ggml_paged/cache.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_paged_scheduler;

struct ggml_paged_scheduler_params {
    size_t size;
    int32_t batch_tokens;  // the most tokens in one step; default 512
    int32_t max_sequences; // the most requests running at once; default 64
    float watermark;       // the share of the pool that admission leaves for running requests to grow; default 0.01
};

struct ggml_paged_request {
    size_t size;
    const int32_t * prompt; // copied
    int32_t prompt_length;
    int32_t max_tokens;          // default 16
    const int32_t * stop_tokens; // copied
    int32_t stop_token_count;
};

// The part of one request that a step computes.
struct ggml_paged_chunk {
    int64_t request;
    int32_t sequence; // in the cache; below max_sequences
    int32_t position; // of tokens[0]
    const int32_t * tokens;
    int32_t length;
    bool samples; // the chunk ends at the request's last token, so its logits give the next one
};

enum ggml_paged_finish_reason {
    GGML_PAGED_FINISH_STOP = 0,   // a stop token, which is the result's last
    GGML_PAGED_FINISH_LENGTH = 1, // max_tokens
};

struct ggml_paged_result {
    int64_t request;
    const int32_t * tokens; // the new ones
    int32_t length;
    int32_t cached_tokens; // prompt tokens that were not computed; this release computes them all
    enum ggml_paged_finish_reason finish_reason;
};

struct ggml_paged_scheduler_stats {
    int32_t waiting;
    int32_t running;
    int32_t peak_running;
    int32_t peak_used_blocks;
    int64_t steps;
    int64_t prefill_tokens; // of prompts, and all that were computed again after a preemption
    int64_t generated_tokens;
    int64_t preemptions;
};

GGML_PAGED_API void ggml_paged_scheduler_defaults(struct ggml_paged_scheduler_params * params, size_t size);
GGML_PAGED_API void ggml_paged_request_defaults(struct ggml_paged_request * request, size_t size);

// The scheduler takes over `cache`, which must be empty: from now on, append only what a step asks for.
// The two may be freed in either order. Freeing the scheduler releases its sequences.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_create(struct ggml_paged_cache * cache,
                                                                  const struct ggml_paged_scheduler_params * params,
                                                                  struct ggml_paged_scheduler ** scheduler);
GGML_PAGED_API void ggml_paged_scheduler_free(struct ggml_paged_scheduler * scheduler);

// Queues a request. Fails with GGML_PAGED_TOO_LARGE if its prompt and max_tokens exceed the whole pool.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_submit(struct ggml_paged_scheduler * scheduler,
                                                                  const struct ggml_paged_request * request,
                                                                  int64_t * id);

// Drops a request and its result, at any time but between next_step and commit.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_abort(struct ggml_paged_scheduler * scheduler, int64_t id);

// Opens a step, which always has a chunk of the oldest request. `*chunks` is 0 if no request is left, and then no
// step is open. The blocks that the chunks need are free: younger requests were preempted to make it so.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_next_step(struct ggml_paged_scheduler * scheduler,
                                                                     int32_t * chunks);

// `chunk->tokens` is valid while the step is open.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_get_chunk(const struct ggml_paged_scheduler * scheduler,
                                                                     int32_t index, struct ggml_paged_chunk * chunk,
                                                                     size_t size);

// Closes the step. `sampled` [count] has one token for each chunk that samples, in the chunks' order.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_commit(struct ggml_paged_scheduler * scheduler,
                                                                  const int32_t * sampled, int32_t count);

// Closes a step that could not be computed. The running requests lose their KV, and will be computed again.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_cancel_step(struct ggml_paged_scheduler * scheduler);

// Takes the earliest result, if `*found`. `result->tokens` is valid until the next result is taken.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_take_result(struct ggml_paged_scheduler * scheduler,
                                                                       struct ggml_paged_result * result, size_t size,
                                                                       bool * found);

GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_get_stats(const struct ggml_paged_scheduler * scheduler,
                                                                     struct ggml_paged_scheduler_stats * stats,
                                                                     size_t size);

#ifdef __cplusplus
}
#endif

#endif
