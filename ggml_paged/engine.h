// Generation for many requests at once: the scheduler, driving a llama.cpp context.
//
//   ggml_paged_engine_submit        any number of requests, at any time
//   ggml_paged_engine_step          computes one batch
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
    int32_t kv_tokens;       // the pool, rounded up to whole blocks; default 8,192
    int32_t max_sequences;   // running at once, at most 256; default 64
    int32_t block_size;      // a power of two up to 256; default 16
    int32_t batch_tokens;    // the most tokens in one step; default 512
    int32_t threads;         // 0, the default: one a core

    // Default true. False runs stock placement and attention under the same scheduler, which then counts single cells.
    bool paged;

    // Stock's mode, when not paged. Both default to true. A cache that is not unified gives each sequence an equal
    // share of kv_tokens, rounded up to 256.
    bool flash_attention;
    bool kv_unified;

    int32_t gpu_layers; // as llama.cpp's -ngl; -1, the default: all, if there is a GPU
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
