// Whether a new context is paged, and how.
#pragma once

#include "ggml_paged/common.h"

#include <llama.h>

namespace ggml_paged {

struct Options {
    bool enabled;
    bool exact; // only if enabled
    int32_t block_size;
    int32_t max_blocks = INT32_MAX; // for a pool smaller than the cache, whose size llama.cpp rounds up to 256
};

// What the flags and the environment say.
Options default_options();
void enable_by_default(bool enabled);
void set_exact_by_default(bool exact);
void set_default_block_size(int32_t block_size);

// Those of the context that this thread is creating.
Options current_options();

GGML_PAGED_API void check_block_size(int32_t block_size);

// llama_init_from_model under `options`, and like it null on failure.
GGML_PAGED_API llama_context * init_context(llama_model & model, const llama_context_params & params,
                                            const Options & options);

} // namespace ggml_paged
