// Turns the paged path on for a llama.cpp context, and reports on it. These functions are in the patched libllama.
#ifndef GGML_PAGED_LLAMA_H
#define GGML_PAGED_LLAMA_H

#include "ggml_paged/common.h"

#include <llama.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_paged_llama_params {
    size_t size;
    bool enabled;       // default: as --kv-paged or LLAMA_KV_PAGED says, or else false
    int32_t block_size; // a power of two up to 256; default 16

    // Exact mode makes a sequence's logits the same bits in any batch; see docs/exact.md. It implies `enabled`.
    // Creating the context fails if the model or the device cannot be exact. Default: as --kv-exact or LLAMA_KV_EXACT
    // says, or else false.
    bool exact;
};

struct ggml_paged_llama_stats {
    int32_t paged_layers; // attention layers that use the paged op
    int32_t stock_layers; // attention layers that use stock attention
    int64_t op_runs;      // one for each paged layer of each micro-batch computed
    int64_t matmul_runs;  // matmuls that our CPU kernels have computed in place of ggml's
};

GGML_PAGED_API void ggml_paged_llama_defaults(struct ggml_paged_llama_params * params, size_t size);

// Sets the default of `enabled` for this process, as --kv-paged does. It overrides LLAMA_KV_PAGED.
GGML_PAGED_API void ggml_paged_llama_enable_by_default(bool enabled);

// Sets the default of `exact` for this process, as --kv-exact does. It overrides LLAMA_KV_EXACT. Turning `enabled` off
// afterwards turns off both.
GGML_PAGED_API void ggml_paged_llama_set_exact_by_default(bool exact);

// Makes later paged contexts map a GPU's KV memory as it is needed, as --kv-on-demand does; see docs/cuda.md. It
// overrides LLAMA_KV_ON_DEMAND. While the GPU's memory is full, llama_decode returns 1, as for a full cache.
GGML_PAGED_API void ggml_paged_llama_set_on_demand_by_default(bool on_demand);

// Sets the default of `block_size` for this process, as --kv-block-size does.
GGML_PAGED_API enum ggml_paged_status ggml_paged_llama_set_default_block_size(int32_t block_size);

// Calls llama_init_from_model with the paged path on or off, as `paged_params` says; NULL takes the defaults. The paged
// path implies a unified KV cache and flash attention.
// Returns NULL on failure; ggml_paged_last_error() says why. Free the context with llama_free.
GGML_PAGED_API struct llama_context * ggml_paged_llama_init(struct llama_model * model,
                                                            struct llama_context_params context_params,
                                                            const struct ggml_paged_llama_params * paged_params);

// Writes all zeros if the context is not paged.
GGML_PAGED_API enum ggml_paged_status ggml_paged_llama_get_stats(const struct llama_context * context,
                                                                 struct ggml_paged_llama_stats * stats, size_t size);

// Compares the pool with llama.cpp's cells. Fails with GGML_PAGED_INTERNAL, naming the first difference, or with
// GGML_PAGED_UNSUPPORTED if the context has no pool.
GGML_PAGED_API enum ggml_paged_status ggml_paged_llama_check(const struct llama_context * context);

#ifdef __cplusplus
}
#endif

#endif
