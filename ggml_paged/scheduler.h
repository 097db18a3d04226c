// Continuous batching over a cache, with chunked prefill and preemption. The scheduler knows tokens and blocks but no
// model, so any runtime can drive it with this loop:
//
//   ggml_paged_scheduler_next_step     decides the chunks of the next batch
//   ggml_paged_cache_append            is called for each chunk, and then the runtime computes the batch
//   ggml_paged_scheduler_commit        takes the sampled tokens
//   ggml_paged_scheduler_take_result   is called until no result is left
#ifndef GGML_PAGED_SCHEDULER_H
#define GGML_PAGED_SCHEDULER_H

#include "ggml_paged/prefix.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_paged_scheduler;

enum { GGML_PAGED_TARGET_TBT_AUTO = -1 };

struct ggml_paged_scheduler_params {
    size_t size;
    int32_t batch_tokens;  // the token budget of one step; default 512
    int32_t max_sequences; // the most requests running at once; default 64
    float watermark;       // the share of the pool that admission leaves for running requests to grow; default 0.01
    int32_t ageing_steps;  // waiting for this many steps makes up for one level of priority; default 256
    bool prefix_cache;     // default true: equal prefixes are shared, and a preempted request reuses its blocks

    // The target for the time between tokens (TBT), in seconds. While requests decode, a step then has only as much
    // prefill as the times of the latest steps allow. GGML_PAGED_TARGET_TBT_AUTO derives the target from those times
    // too. The default, 0, sets no target, so that the steps are the same in every run.
    double target_tbt;
};

struct ggml_paged_request {
    size_t size;
    const int32_t * prompt; // copied
    int32_t prompt_length;
    int32_t max_tokens;          // default 16
    const int32_t * stop_tokens; // copied; at most 65,536
    int32_t stop_token_count;

    // These four fields mean the same as in ggml_paged_prefix. Their data is copied.
    int32_t input_count;
    const struct ggml_paged_input * inputs;
    const char * scope;
    size_t scope_bytes;

    int32_t priority; // from -1,000 to 1,000; a higher priority runs first, and may preempt a lower
    bool share;       // default true; if false, the request neither reuses others' KV nor shares its own

    // These fields make forks, for parallel sampling and beam search. If `parent` is running or kept, the request
    // reuses all the tokens that the two have in common, not only whole blocks. With `keep`, a request holds its KV
    // after it ends, until it is aborted or is evicted for another request.
    bool keep;
    int64_t parent; // default -1: none
};

// A chunk is the part of one request that a step computes.
struct ggml_paged_chunk {
    int64_t request;
    int32_t sequence; // the request's sequence in the cache; below max_sequences
    int32_t position; // of tokens[0]
    const int32_t * tokens;
    int32_t length;
    bool samples;   // the chunk ends at the request's last token, so its logits give the next token
    int32_t drafts; // this many of the last tokens are draft tokens, and each needs its logits too
};

enum ggml_paged_finish_reason {
    GGML_PAGED_FINISH_STOP = 0,   // a stop token, which ends the result, or ggml_paged_scheduler_stop_after
    GGML_PAGED_FINISH_LENGTH = 1, // max_tokens
};

struct ggml_paged_result {
    int64_t request;
    const int32_t * tokens; // the generated tokens
    int32_t length;
    int32_t cached_tokens; // prompt tokens that were not computed
    enum ggml_paged_finish_reason finish_reason;
};

struct ggml_paged_scheduler_stats {
    int32_t waiting;
    int32_t running;
    int32_t peak_running;
    int32_t peak_used_blocks;
    int64_t steps;
    int64_t prefill_tokens; // prompt tokens computed, and tokens recomputed after a preemption
    int64_t generated_tokens;
    int64_t preemptions;
    int64_t prompt_tokens; // the prompt tokens of the requests that have started
    int64_t cached_tokens; // the prompt_tokens that were reused and not computed
    int64_t drafted_tokens;
    int64_t accepted_tokens;
    int64_t first_tokens;       // the generated_tokens that were a request's first
    double first_token_seconds; // the sum of the times to first token (TTFT), each from submission
    double later_token_seconds; // the sum of the times between tokens
    double step_seconds;        // the time between next_step and commit
    double scheduling_seconds;  // the time inside next_step and commit, swapping included
};

GGML_PAGED_API void ggml_paged_scheduler_defaults(struct ggml_paged_scheduler_params * params, size_t size);
GGML_PAGED_API void ggml_paged_request_defaults(struct ggml_paged_request * request, size_t size);

// The scheduler takes over `cache`, which must be empty, and owns the sequences below max_sequences. A call that would
// change such a sequence fails with GGML_PAGED_OUT_OF_ORDER, except for one append of each chunk of the open step.
// The cache and the scheduler may be freed in either order. Freeing the scheduler releases its sequences.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_create(struct ggml_paged_cache * cache,
                                                                  const struct ggml_paged_scheduler_params * params,
                                                                  struct ggml_paged_scheduler ** scheduler);
GGML_PAGED_API void ggml_paged_scheduler_free(struct ggml_paged_scheduler * scheduler);

// Queues a request. Fails with GGML_PAGED_TOO_LARGE if its prompt and max_tokens exceed the whole pool.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_submit(struct ggml_paged_scheduler * scheduler,
                                                                  const struct ggml_paged_request * request,
                                                                  int64_t * id);

// Drops a request, its result and its kept KV. Call it at any time except between next_step and commit.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_abort(struct ggml_paged_scheduler * scheduler, int64_t id);

// Sets draft tokens for speculative decoding. The request's next step computes as many drafts as fit, and the commit
// rolls back the wrong drafts. Call it between steps.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_set_draft(struct ggml_paged_scheduler * scheduler,
                                                                     int64_t id, const int32_t * tokens, int32_t count);

// Ends the request as a stop token would, once it has generated `tokens` tokens. It must have fewer now.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_stop_after(struct ggml_paged_scheduler * scheduler,
                                                                      int64_t id, int32_t tokens);

// Opens a step, which gives its token budget first to the decoding requests and then to prompts. The chunks are in
// order of rank (priority, then arrival). `*chunks` is 0 if no request is left, and then no step is open. To free the
// blocks that the chunks need, the call evicts cached blocks, and then preempts the requests that rank last.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_next_step(struct ggml_paged_scheduler * scheduler,
                                                                     int32_t * chunks);

// `chunk->tokens` is valid while the step is open.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_get_chunk(const struct ggml_paged_scheduler * scheduler,
                                                                     int32_t index, struct ggml_paged_chunk * chunk,
                                                                     size_t size);

// Closes the step. For each chunk that samples, in the chunks' order, `sampled` [count] has the token sampled after the
// chunk's last known token, and then the token sampled after each draft. Tokens sampled after a wrong draft are
// ignored.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_commit(struct ggml_paged_scheduler * scheduler,
                                                                  const int32_t * sampled, int32_t count);

// Closes a step that could not be computed. The running requests are preempted.
GGML_PAGED_API enum ggml_paged_status ggml_paged_scheduler_cancel_step(struct ggml_paged_scheduler * scheduler);

// Takes the earliest result, or sets `*found` to false. `result->tokens` is valid until the next result is taken.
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
