// Sizes a pool from the memory that is free.
#pragma once

#include "ggml_paged/common.h"

#include <llama.h>

namespace ggml_paged {

// Returns how many tokens of KV fit both in half of the host's available memory and in each GPU's free memory less some
// headroom.
GGML_PAGED_API int64_t tokens_that_fit(const llama_model & model, ggml_type type, int32_t batch_tokens);

} // namespace ggml_paged
