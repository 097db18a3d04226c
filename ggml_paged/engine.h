// Generates for many requests at once, with continuous batching: the scheduler drives a llama.cpp context.
//
//   ggml_paged_engine_submit        queues a request, at any time
//   ggml_paged_engine_step          computes one batch; ggml_paged_engine_run steps until there is output
//   ggml_paged_engine_take_result   returns a finished request; call it until none is found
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

    // The size of the pool, rounded up to whole blocks. The default, -1, sizes the pool from the free memory, or takes
    // 8,192 if not paged.
    int32_t kv_tokens;

    int32_t max_sequences; // the most requests that run at once, up to 1,024; default 64
    int32_t block_size;    // a power of two up to 256; default 16
    int32_t batch_tokens;  // the most tokens in one step; default -1: 512, or twice max_sequences if that is more
    int32_t threads;       // default 0: one thread for each core

    // Default true. False runs stock placement and attention under the same scheduler, which then counts single cells.
    bool paged;

    // These choose stock's mode when `paged` is false. Both default to true. A cache that is not unified gives each
    // sequence an equal share of kv_tokens, rounded up to a multiple of 256.
    bool flash_attention;
    bool kv_unified;

    int32_t gpu_layers; // as llama.cpp's -ngl; -1, the default: all, if there is a GPU

    // Default true: requests share equal prefixes, where the model allows; see `shares_prefixes`.
    bool prefix_cache;

    // Where evicted prefixes and preempted requests are swapped out to: host memory and a store on disk, as in
    // ggml_paged_swap_params. By default neither is used.
    bool swap_always;
    int64_t swap_bytes;
    const char * store_path;
    int64_t store_bytes;

    bool exact; // as in ggml_paged_llama_params; default false

    // The most host memory for snapshots of sliding-window and recurrent state. The default, -1, is room for three
    // snapshots for each of max_sequences, within a quarter of the memory that the weights and the pool leave.
    int64_t snapshot_bytes;

    // The target for the time between tokens, as in ggml_paged_scheduler_params. The default here is
    // GGML_PAGED_TARGET_TBT_AUTO, which limits prefill only while a request with `stream` decodes.
    double target_tbt;

    // Maps a GPU's KV memory as it is needed, as LLAMA_KV_ON_DEMAND=1 also does; see docs/cuda.md. Default false.
    bool on_demand;
};

// The bytes of a PNG, JPEG, GIF or BMP file, of up to 2^27 pixels.
struct ggml_paged_image {
    const char * data;
    size_t bytes;
};

struct ggml_paged_engine_request {
    size_t size;
    const int32_t * prompt; // copied
    int32_t prompt_length;
    int32_t max_tokens; // default 16
    float temperature;  // 0, the default: greedy
    uint32_t seed;      // UINT32_MAX, the default: a random one
    bool ignore_eos;    // go on past the end of text

    // With the next two fields, a test can compare two engines' logits position by position (teacher forcing).
    bool keep_logits;              // keep the logits of every position; see ggml_paged_engine_get_logits
    const int32_t * forced_tokens; // [max_tokens] or NULL, copied: these replace the sampled tokens

    // These configure llama.cpp's samplers. By default each sampler does nothing.
    int32_t top_k;
    float top_p;
    float min_p;
    float typical_p;
    float repeat_penalty;
    float frequency_penalty;
    float presence_penalty;
    int32_t penalty_window; // how many recent tokens the penalties count, the prompt's included; default 64
    const char * grammar;   // GBNF, starting at the rule `root`

    // If the request has stop strings, logprobs or `stream`, ggml_paged_engine_take_token reports each new token. The
    // text ends before the first stop string to appear.
    const char * const * stops; // [stop_count]: at most 64 strings of up to 1,024 bytes
    int32_t stop_count;
    int32_t logprobs; // report the token's logprob and this many top tokens, at most 1,024; default -1: none
    bool stream;

    // These three fields are as in ggml_paged_request.
    bool keep;
    int32_t priority;
    int64_t parent;

    const char * cache_salt; // Requests share KV only if their salts are equal. It may be NULL.

    // 1 lets the request share KV with other requests, and 0 forbids it. The default, -1, means 1, except with
    // keep_logits, because a prefix hit gives no logits.
    int32_t share;

    int32_t adapter;     // from ggml_paged_engine_load_adapter; default -1: none
    float adapter_scale; // default 1

    // A step checks at most this many draft tokens, up to 64, and only as many as pay. 0 turns drafts off. The default,
    // -1, turns them on unless the model has a GPU.
    int32_t draft_tokens;

    // The text is JSON that satisfies this schema, unless it ends with GGML_PAGED_FINISH_LENGTH: stop strings and stop
    // tokens do not cut it short. A schema that cannot be enforced is refused, and so is one together with `grammar` or
    // `forced_tokens`.
    const char * json_schema;

    const int32_t * stop_tokens; // [stop_token_count], copied: these end the text, even with ignore_eos
    int32_t stop_token_count;

    // Until this many tokens are generated, no stop token is sampled and no stop string ends the text.
    int32_t min_tokens;

    const int32_t * bias_tokens; // [bias_count], copied: each token's logit gets its bias added, before any sampler
    const float * biases;
    int32_t bias_count;

    // These score the prompt: each of its tokens from index `first_scored` on is reported with its logprob and
    // `prompt_logprobs` top tokens. A cached token has no logits, so only the KV before the scored tokens is reused.
    int32_t prompt_logprobs; // default -1: the prompt is not scored
    int32_t first_scored;    // default 1

    const int32_t * prediction; // [prediction_length], copied: what the answer is likely to be, as a source of drafts
    int32_t prediction_length;

    const char * regex;    // The whole text matches this regular expression, unless it is cut short or stopped.
    bool clips_max_tokens; // Where max_tokens does not fit beside the prompt, it is lowered and not refused.

    // A chat takes the place of `prompt`. It is as for ggml_paged_engine_apply_template, and may also have OpenAI's
    // `tool_choice` and `parallel_tool_calls`. Unless the request has a grammar, a schema or a regex, its tool calls
    // follow their schemas, and ggml_paged_engine_get_answer gives the parsed reply.
    const char * chat;

    // [image_count], copied: an image for each of the chat's parts {"type": "media_marker", "text": ""}, in order.
    const struct ggml_paged_image * images;
    int32_t image_count;

    // If this is not NULL, the request generates nothing, and ggml_paged_engine_get_answer gives the prompt's
    // embedding. "default" is the model's own pooling. For a model that has none it is "last" if attention is causal,
    // and "mean" if not; such a model also takes "mean", "cls" and "last".
    const char * pooling;
};

struct ggml_paged_tool_call {
    const char * id; // empty unless the model wrote one
    const char * name;
    const char * arguments; // JSON
};

// What a finished request has besides its tokens.
struct ggml_paged_answer {
    int32_t prompt_length;
    const float * embedding; // [embedding_size], not normalised; NULL unless the request had `pooling`

    // These are a chat's reply, as llama-server parses it. `content` is NULL if there was nothing to parse, so that the
    // tokens' text is the whole reply. A call that max_tokens cut short is left out.
    const char * content;
    size_t content_bytes;
    const char * reasoning;
    size_t reasoning_bytes;
    const struct ggml_paged_tool_call * tool_calls; // [tool_call_count]
    int32_t tool_call_count;
};

struct ggml_paged_token {
    int64_t request;
    int32_t token;
    float logprob; // from the model's own logits, before any sampler

    // The text that can now be shown, which may end within a UTF-8 character. Text that might start a stop string is
    // held back until a later token.
    const char * text;
    size_t text_bytes;

    const int32_t * top_tokens; // [top_count], the likeliest first
    const float * top_logprobs;
    int32_t top_count;
    bool is_prompt; // the token is reported for `prompt_logprobs`, and was not generated
};

struct ggml_paged_logits {
    int64_t request;
    int32_t position;
    const float * values; // [vocabulary_size], for the token after `position`
};

// The strings and arrays in this struct live as long as the engine.
struct ggml_paged_engine_info {
    int32_t vocabulary_size;
    int32_t max_length; // the most tokens in a prompt and its completion together
    int32_t paged_layers;
    int32_t stock_layers;
    int64_t kv_bytes; // allocated by llama.cpp, which rounds the pool up to 256 tokens
    int64_t op_runs;  // runs of the paged op so far: one for each paged layer of each step
    bool has_tokenizer;
    const char * description;   // what is paged, with which kernel, and why any layer is not
    const char * chat_template; // Jinja, or NULL
    const int32_t * end_tokens; // [end_token_count]: the end-of-generation tokens
    int32_t end_token_count;
    const char * start_text; // the text of the BOS token
    const char * end_text;   // the text of the EOS token
    bool adds_start;         // whether ggml_paged_engine_tokenize adds the BOS token

    // False when not paged, and for the few models with a KV cache of their own kind. Every prompt and every
    // preempted request is then computed whole, and drafts are ignored.
    bool shares_prefixes;
    double planning_seconds;  // time spent so far on choosing cells and planning attention
    int64_t max_prompt_bytes; // a text with more bytes than this has more than max_length tokens
    int32_t start_token;      // BOS, or -1
    int32_t end_token;        // EOS, or -1
    int32_t embedding_size;
    int32_t max_embedding_length; // the most tokens in a prompt with `pooling`
};

GGML_PAGED_API void ggml_paged_engine_defaults(struct ggml_paged_engine_params * params, size_t size);
GGML_PAGED_API void ggml_paged_engine_request_defaults(struct ggml_paged_engine_request * request, size_t size);

// The first engine installs a logger in front of llama.cpp's, to learn why a call failed. That logger passes every line
// on, unless `quiet` is set.
GGML_PAGED_API void ggml_paged_engine_set_quiet(bool quiet);

GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_create(const struct ggml_paged_engine_params * params,
                                                               struct ggml_paged_engine ** engine);
GGML_PAGED_API void ggml_paged_engine_free(struct ggml_paged_engine * engine);

// Gives the size of the pool that an engine with these parameters would choose, without loading the model's weights.
// `*fits` is false if that engine would warn that memory is short.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_measure(const struct ggml_paged_engine_params * params,
                                                                int32_t * kv_tokens, bool * fits);

// Converts UTF-8 to tokens, and adds the special tokens that the model puts around a text. Special tokens written out
// in `text` are recognised. `*tokens` is valid until the next call of this function.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_tokenize(struct ggml_paged_engine * engine, const char * text,
                                                                 size_t bytes, const int32_t ** tokens,
                                                                 int32_t * count);

// Returns the bytes that `tokens` add to a text, which may end within a character. Special tokens add no bytes. `*text`
// is valid until the next call of this function.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_detokenize(struct ggml_paged_engine * engine,
                                                                   const int32_t * tokens, int32_t count,
                                                                   const char ** text, size_t * bytes);

// Applies the model's chat template as llama-server does. `chat` is a JSON object with OpenAI's `messages`, and any of
// `tools`, `chat_template_kwargs`, `add_generation_prompt` and `continue_final_message`. A last message of the
// assistant is the start of the reply. Fails with GGML_PAGED_UNSUPPORTED if the template would leave out the tools,
// their calls or their results. `*text` is valid until the next call of this function or of
// ggml_paged_engine_detokenize.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_apply_template(struct ggml_paged_engine * engine,
                                                                       const char * chat, const char ** text,
                                                                       size_t * bytes);

// Applies the chat template and tokenizes the result. A special token that is written in a message, such as <|im_end|>,
// is tokenized as plain text. `*tokens` is valid until the next call of this function or of ggml_paged_engine_tokenize.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_tokenize_chat(struct ggml_paged_engine * engine,
                                                                      const char * chat, const int32_t ** tokens,
                                                                      int32_t * count);

// Tells whether llama.cpp can show tools in this Jinja chat template, and parse their calls.
GGML_PAGED_API enum ggml_paged_status ggml_paged_template_calls_tools(const char * chat_template, bool * calls_tools);

// Loads the model's vision projector (mmproj) from a GGUF file, which requests with images need. An engine has one.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_load_projector(struct ggml_paged_engine * engine,
                                                                       const char * path);

// Queues a request. Fails with GGML_PAGED_TOO_LARGE if the request exceeds the pool, or the context that the model was
// trained for.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_submit(struct ggml_paged_engine * engine,
                                                               const struct ggml_paged_engine_request * request,
                                                               int64_t * id);
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_abort(struct ggml_paged_engine * engine, int64_t id);

// Computes one step, or does nothing if no request is left. If the step fails, every request stays queued.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_step(struct ggml_paged_engine * engine);

// Lists the requests that made the latest step fail, for example because their logits overflow under their adapter.
// Abort those requests, and the others go on. `*count` is 0 if no request was at fault. `*ids` is valid until the next
// step.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_failed(const struct ggml_paged_engine * engine,
                                                                   const int64_t ** ids, int32_t * count);

// Runs at least one step, and continues until a request ends, streams a token or keeps logits, until no request is
// left, or until `seconds` have passed. It also returns after a short pause if every request waits for GPU memory.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_run(struct ggml_paged_engine * engine, double seconds);

// Takes the earliest new token, and sets `*found` to whether there was one. The token's pointers are valid until the
// next token is taken.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_take_token(struct ggml_paged_engine * engine,
                                                                   struct ggml_paged_token * token, size_t size,
                                                                   bool * found);

// Loads a LoRA adapter from a GGUF file, for as long as the engine lives. Requests with different adapters share a
// batch, with the exceptions in docs/serving.md.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_load_adapter(struct ggml_paged_engine * engine,
                                                                     const char * path, int32_t * adapter);

// These work as ggml_paged_cache_save and ggml_paged_cache_take_warning do. Freeing the engine does not save.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_save(struct ggml_paged_engine * engine);
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_take_warning(struct ggml_paged_engine * engine,
                                                                     const char ** text);

// Gives the memory of free blocks back to the operating system, or under `on_demand` to the GPU. With `evict`, first
// evicts all cached blocks.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_trim(struct ggml_paged_engine * engine, bool evict);

// Gets row `index` of the logits that the latest step kept, and sets `*found` to whether that row exists. The logits
// are valid until the next step. A position that is recomputed after a preemption is reported again.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_logits(const struct ggml_paged_engine * engine,
                                                                   int32_t index, struct ggml_paged_logits * logits,
                                                                   size_t size, bool * found);

// Takes a finished request, as ggml_paged_scheduler_take_result does.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_take_result(struct ggml_paged_engine * engine,
                                                                    struct ggml_paged_result * result, size_t size,
                                                                    bool * found);

// Gets the answer of the request whose result was taken last. Its pointers are valid until the next result is taken.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_answer(const struct ggml_paged_engine * engine,
                                                                   struct ggml_paged_answer * answer, size_t size);

GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_info(const struct ggml_paged_engine * engine,
                                                                 struct ggml_paged_engine_info * info, size_t size);
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_cache_stats(const struct ggml_paged_engine * engine,
                                                                        struct ggml_paged_cache_stats * stats,
                                                                        size_t size);
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_scheduler_stats(const struct ggml_paged_engine * engine,
                                                                            struct ggml_paged_scheduler_stats * stats,
                                                                            size_t size);

// For each block of the pool, writes one sequence that uses the block (or -1) and the number of tokens in the block.
// `blocks` must be the number of blocks in the pool.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_get_blocks(const struct ggml_paged_engine * engine,
                                                                   int32_t blocks, int32_t * sequences,
                                                                   int32_t * tokens);

// Checks the pool's consistency, as ggml_paged_cache_check does.
GGML_PAGED_API enum ggml_paged_status ggml_paged_engine_check(const struct ggml_paged_engine * engine);

#ifdef __cplusplus
}
#endif

#endif
