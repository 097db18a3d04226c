// Generation for many requests at once: the scheduler, driving a llama.cpp context.
//
//   ggml_paged_engine_submit        any number of requests, at any time
//   ggml_paged_engine_step          computes one batch; ggml_paged_engine_run goes on until there is news
//   ggml_paged_engine_take_result   until there is none
#ifndef GGML_PAGED_ENGINE_H
#define GGML_PAGED_ENGINE_H

#include "ggml_paged/scheduler.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_paged_engine;

struct ggml_paged_engine_params {
    size_t size;
    const char * model_path; // a GGUF file
    const char * kv_type;    // default "f16"
    int32_t kv_tokens;     // the pool, rounded up to whole blocks; default -1: from free memory, or 8,192 if not paged
    int32_t max_sequences; // running at once, at most 1,024; default 64
    int32_t block_size;    // a power of two up to 256; default 16
    int32_t batch_tokens;  // the most tokens in one step; default -1: 512, or twice max_sequences
    int32_t threads;       // 0, the default: one a core

    // Default true. False runs stock placement and attention under the same scheduler, which then counts single cells.
    bool paged;

    // Stock's mode, when not paged. Both default to true. A cache that is not unified gives each sequence an equal
    // share of kv_tokens, rounded up to 256.
    bool flash_attention;
    bool kv_unified;

    int32_t gpu_layers; // as llama.cpp's -ngl; -1, the default: all, if there is a GPU

    // Default true: requests share equal prefixes, where the model allows; see `shares_prefixes`.
    bool prefix_cache;

    // The tiers of evicted prefixes and preempted requests, as in ggml_paged_swap_params. By default there are none.
    bool swap_always;
    int64_t swap_bytes;
    const char * store_path;
    int64_t store_bytes;

    bool exact; // as in ggml_paged_llama_params; default false
};

struct ggml_paged_engine_request {
    size_t size;
    const int32_t * prompt; // copied
    int32_t prompt_length;
    int32_t max_tokens; // default 16
    float temperature;  // 0, the default: greedy
    uint32_t seed;      // UINT32_MAX, the default: a random one
    bool ignore_eos;    // go on past the end of text

    // To compare two paths position by position:
    bool keep_logits;              // for every position, the prompt's too; see ggml_paged_engine_get_logits
    const int32_t * forced_tokens; // [max_tokens] or NULL, copied: taken in place of the sampled ones

    // llama.cpp's samplers. By default each does nothing.
    int32_t top_k;
    float top_p;
    float min_p;
    float typical_p;
    float repeat_penalty;
    float frequency_penalty;
    float presence_penalty;
    int32_t penalty_window; // the last tokens that the penalties count, the prompt's too; default 64
    const char * grammar;   // GBNF, from its rule `root`

    // Any of these three makes each new token come from ggml_paged_engine_take_token.
    const char * const * stops; // [stop_count], at most 64 of 1,024 bytes: the text ends before the first to appear
    int32_t stop_count;
    int32_t logprobs; // the token's own, and those of this many top tokens, at most 1,024; default -1: none
    bool stream;

    bool keep; // these three as in ggml_paged_request
    int32_t priority;
    int64_t parent;

    const char * cache_salt; // requests share KV only if theirs are equal; may be NULL
    int32_t
        share; // 0: with no request; 1: with any; default -1: 1, but 0 with keep_logits, since a hit gives no logits
    int32_t adapter;      // from ggml_paged_engine_load_adapter; default -1: none
    float adapter_scale;  // default 1
    int32_t draft_tokens; // the most that a step guesses by prompt lookup, at most 64; default 0
};

struct ggml_paged_token {
    int64_t request;
    int32_t token;
    float logprob; // the model's own, before any sampler

    // The text that is now certain, which may stop within a character. What might start a stop string comes later.
    const char * text;
    size_t text_bytes;

    const int32_t * top_tokens; // [top_count], the likeliest first
    const float * top_logprobs;
    int32_t top_count;
};

struct ggml_paged_logits {
    int64_t request;
    int32_t position;
    const float * values; // [vocabulary_size], for the token after `position`
};

// Its strings live as long as the engine.
struct ggml_paged_engine_info {
    int32_t vocabulary_size;
    int32_t max_length; // of a prompt and its new tokens together
    int32_t paged_layers;
    int32_t stock_layers;
    int64_t kv_bytes; // allocated by llama.cpp, which rounds the pool up to 256 tokens
    int64_t op_runs;  // of the paged op so far: one for each paged layer of each step
    bool has_tokenizer;
    const char * description;   // what is paged, with which kernel, and why any layer is not
    const char * chat_template; // Jinja, or NULL
    const int32_t * end_tokens; // [end_token_count]: each ends a text
    int32_t end_token_count;
    const char * start_text; // of the tokens that start and end a text, for the template
    const char * end_text;
    bool adds_start; // ggml_paged_engine_tokenize does

    // False when not paged, and for models with sliding-window, recurrent or M-RoPE layers. Every prompt and every
    // preempted request is then computed whole, and drafts are ignored.
    bool shares_prefixes;
    double planning_seconds;  // so far, on choosing slots and planning attention
    int64_t max_prompt_bytes; // max_length of the longest token: a longer text is not worth tokenizing
};

GGML_PAGED_API void ggml_paged_engine_defaults(struct ggml_paged_engine_params * params, size_t size);
GGML_PAGED_API void ggml_paged_engine_request_defaults(struct ggml_paged_engine_request * request, size_t size);

// The first engine puts itself in front of llama.cpp's logger, to learn why a call failed. It passes every line on,
// unless this is set.
GGML_PAGED_API void ggml_paged_engine_set_quiet(bool quiet);

GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_create(const struct ggml_paged_engine_params * params,
                                                               struct ggml_paged_engine ** engine);
GGML_PAGED_API void ggml_paged_engine_free(struct ggml_paged_engine * engine);

// UTF-8 to tokens, with those that the model puts around a text. Special tokens written out in `text` are recognised.
// `*tokens` is valid until the next such call.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_tokenize(struct ggml_paged_engine * engine, const char * text,
                                                                 size_t bytes, const int32_t ** tokens,
                                                                 int32_t * count);

// The bytes that `tokens` add to a text, which may stop within a character. Special tokens add none.
// `*text` is valid until the next such call.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_detokenize(struct ggml_paged_engine * engine,
                                                                   const int32_t * tokens, int32_t count,
                                                                   const char ** text, size_t * bytes);

// Fails with GGML_PAGED_TOO_LARGE if the request exceeds the pool, or the context that the model was trained for.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_submit(struct ggml_paged_engine * engine,
                                                               const struct ggml_paged_engine_request * request,
                                                               int64_t * id);
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_abort(struct ggml_paged_engine * engine, int64_t id);

// Does nothing if no request is left. If it fails, every request stays queued.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_step(struct ggml_paged_engine * engine);

// The requests through whose own fault the latest step failed, such as by logits that overflow under their adapter.
// Abort them, and the others go on. `*count` is 0 if there are none. `*ids` is valid until the next step.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_failed(const struct ggml_paged_engine * engine,
                                                                   const int64_t ** ids, int32_t * count);

// Steps until a request ends, streams a token or keeps logits, none is left, or the time is up. At least once.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_run(struct ggml_paged_engine * engine, double seconds);

// Takes the earliest new token, if `*found`. What it points to is valid until the next is taken.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_take_token(struct ggml_paged_engine * engine,
                                                                   struct ggml_paged_token * token, size_t size,
                                                                   bool * found);

// A LoRA adapter in GGUF, which stays as long as the engine. A step has a batch for each adapter and scale in it.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_load_adapter(struct ggml_paged_engine * engine,
                                                                     const char * path, int32_t * adapter);

// As ggml_paged_cache_save and ggml_paged_cache_take_warning. Freeing the engine does not save.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_save(struct ggml_paged_engine * engine);
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_take_warning(struct ggml_paged_engine * engine,
                                                                     const char ** text);

// Returns the host memory of free blocks to the system, and with `evict` that of cached ones too.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_trim(struct ggml_paged_engine * engine, bool evict);

// Row `index` of the logits that the latest step kept, if `*found`. They are valid until the next step.
// A position that is computed again after a preemption comes again.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_logits(const struct ggml_paged_engine * engine,
                                                                   int32_t index, struct ggml_paged_logits * logits,
                                                                   size_t size, bool * found);

// As ggml_paged_scheduler_take_result.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_take_result(struct ggml_paged_engine * engine,
                                                                    struct ggml_paged_result * result, size_t size,
                                                                    bool * found);

GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_info(const struct ggml_paged_engine * engine,
                                                                 struct ggml_paged_engine_info * info, size_t size);
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_cache_stats(const struct ggml_paged_engine * engine,
                                                                        struct ggml_paged_cache_stats * stats,
                                                                        size_t size);
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_scheduler_stats(const struct ggml_paged_engine * engine,
                                                                            struct ggml_paged_scheduler_stats * stats,
                                                                            size_t size);

// For each of the pool's `blocks`: a sequence that holds it, or -1, and how many tokens it holds.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_blocks(const struct ggml_paged_engine * engine,
                                                                   int32_t blocks, int32_t * sequences,
                                                                   int32_t * tokens);

// As ggml_paged_cache_check.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_check(const struct ggml_paged_engine * engine);

#ifdef __cplusplus
}
#endif

#endif
