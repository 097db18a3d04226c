// Divides the memory among the weights, the pool, and the swap space and snapshots, for the engine and the server.
#pragma once

#include "ggml_paged/common.h"

#include <llama.h>

#include <vector>

namespace ggml_paged {

// Returns how many tokens of KV fit this replica. They may take half of the host memory that the weights leave to it,
// and its share of each GPU's free memory, less some headroom.
GGML_PAGED_API int64_t tokens_that_fit(const llama_model & model, ggml_type type, int32_t batch_tokens);

// Returns the host memory that swap space and snapshots may take together by default. That is half of what this replica
// has left once the contexts' pools are full; the other half is for compute buffers, requests and the system.
GGML_PAGED_API int64_t room_for_swap(const std::vector<llama_context *> & contexts);

// Pauses for a moment. Call it while every request waits for GPU memory that another program has taken, so that the
// loop of steps does not spin.
GGML_PAGED_API void pause_for_memory();

} // namespace ggml_paged
