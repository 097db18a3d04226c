// Facts about a model that llama.h gives only once the model has a context.
#pragma once

#include "ggml_paged/common.h"

#include <llama.h>

namespace ggml_paged {

GGML_PAGED_API bool has_causal_attention(const llama_model & model);

// Returns how the model's own graph pools the tokens' embeddings. Most models that generate have no pooling.
GGML_PAGED_API enum llama_pooling_type pooling_of(const llama_model & model);

} // namespace ggml_paged
