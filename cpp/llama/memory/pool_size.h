#pragma once

#include "ggml_paged/common.h"

#include <llama.h>

namespace ggml_paged {

// The tokens of KV that fit in half of the host's available memory, and in each GPU's free memory less headroom.
GGML_PAGED_API int64_t tokens_that_fit(const llama_model & model, ggml_type type, int32_t batch_tokens);

} // namespace ggml_paged
