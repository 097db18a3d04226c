// Samples one request's tokens with llama.cpp's samplers, under a grammar if the request has one.
#pragma once

#include "cpp/engine/model.h"
#include "ggml_paged/engine.h"

#include <optional>

namespace ggml_paged {

class Sampler {
public:
    // Throws on a bad setting.
    Sampler(const Model & model, const ggml_paged_engine_request & request);

    // Returns no token if the grammar allows none. `candidates` is scratch memory.
    std::optional<int32_t> sample(const float * logits, std::vector<llama_token_data> & candidates);

private:
    int32_t choose(const float * logits, std::vector<llama_token_data> & candidates, bool within_grammar);
    bool grammar_allows(int32_t token);

    int32_t vocabulary_size_;
    llama_sampler_ptr chain_; // Null means greedy sampling with no penalty or grammar.
    llama_sampler_ptr grammar_;
};

} // namespace ggml_paged
