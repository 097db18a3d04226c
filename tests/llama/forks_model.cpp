// The tests preload this library to make any model a fork's own: its architecture gets a name that we do not know. If
// BLIND_FROM is set, the model also fills the cache's mask in its own way: a token at that position or later does not
// attend to the first key that it otherwise would.
#include <dlfcn.h>
#include <llama-batch.h>
#include <llama-graph.h>
#include <llama-kv-cache.h>
#include <llama-model.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

std::string llama_model::arch_name() const { // NOLINT(readability-convert-member-functions-to-static)
    return "of-a-fork";
}

void llama_kv_cache_context::set_input_attn_mask(const llm_attn_mask & mask, const llama_ubatch * batch,
                                                 bool causal_attn) const {
    using Fill = void (*)(const llama_kv_cache_context *, const llm_attn_mask &, const llama_ubatch *, bool);
    static const auto fill = reinterpret_cast<Fill>(
        dlsym(RTLD_NEXT, "_ZNK22llama_kv_cache_context19set_input_attn_maskERK13llm_attn_maskPK12llama_ubatchb"));
    fill(this, mask, batch, causal_attn);

    const char * blind_from = std::getenv("BLIND_FROM");
    for (uint32_t i = 0; blind_from != nullptr && mask.raw->buffer != nullptr && i < batch->n_tokens; ++i) {
        ggml_fp16_t * row = static_cast<ggml_fp16_t *>(mask.raw->data) + i * mask.raw->ne[0];
        if (batch->pos[i] >= std::strtol(blind_from, nullptr, 10)) {
            *std::find(row, row + mask.raw->ne[0], ggml_fp32_to_fp16(0)) = ggml_fp32_to_fp16(-INFINITY);
        }
    }
}
