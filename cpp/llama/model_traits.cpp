#include "cpp/llama/model_traits.h"

#include <llama-model.h>

#include <algorithm>

namespace ggml_paged {

bool has_causal_attention(const llama_model & model) {
    return model.hparams.causal_attn;
}

enum llama_pooling_type pooling_of(const llama_model & model) {
    return std::max(model.hparams.pooling_type, LLAMA_POOLING_TYPE_NONE);
}

} // namespace ggml_paged
