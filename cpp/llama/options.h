// Declares the options that decide whether a new llama_context is paged, and how. They come from the flags and the
// environment, or from the caller of init_context.
#pragma once

#include "ggml_paged/common.h"

#include <llama.h>

namespace ggml_paged {

// A paged context has room for this many more outputs in a batch than its program asks for. llama-server asks for about
// one output for each slot, and aborts on more, but scoring a prompt needs an output for each token.
constexpr int32_t spare_outputs = 32;

// llama.cpp rounds a KV cache's size, and the number of cells that attention reads, up to a multiple of this.
constexpr int32_t cell_padding = 256;

struct Options {
    bool enabled;
    bool exact;     // Exact mode requires `enabled`.
    bool on_demand; // GPU memory is mapped as the pool fills.
    int32_t block_size;

    // Keeps the pool smaller than the KV cache, whose size llama.cpp pads. The limit is rounded up to whole blocks, and
    // does not apply to a sliding window's cache.
    int32_t max_cells = INT32_MAX;

    // The program's other flags would give stock a unified cache too.
    bool stock_is_unified = false;
};

// Returns the options that the flags and the environment give.
GGML_PAGED_API Options default_options();

// These functions implement --kv-paged, --kv-exact, --kv-on-demand and --kv-block-size for the whole process.
void enable_by_default(bool enabled);
void set_exact_by_default(bool exact);
void set_on_demand_by_default(bool on_demand);
void set_default_block_size(int32_t block_size);

// Records that the command line would give stock a unified cache, before --kv-paged implies one.
GGML_PAGED_API void set_stock_is_unified(bool is_unified);

// Returns the options of the context that this thread is creating.
Options current_options();

// Calls llama_init_from_model under `options`, and returns null if that fails. Throws if the block size is invalid.
GGML_PAGED_API llama_context * init_context(llama_model & model, const llama_context_params & params,
                                            const Options & options);

} // namespace ggml_paged
