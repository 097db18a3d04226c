// Samples one request's tokens with llama.cpp's samplers, under a grammar if the request has one.
#pragma once

#include "cpp/engine/sampling/constraints.h"
#include "cpp/engine/sampling/grammar.h"
#include "ggml_paged/engine.h"

#include <optional>

namespace ggml_paged {

class Sampler {
public:
    // Throws on a bad setting. Only a request with no grammar, schema or regex of its own can have `tool_rules`.
    Sampler(const Model & model, const ggml_paged_engine_request & request,
            const std::optional<ToolRules> & tool_rules);

    // Returns no token if the grammar allows none. A token in `avoided` is taken only if no other is allowed.
    // `candidates` is scratch memory.
    std::optional<int32_t> sample(const float * logits, const std::vector<int32_t> & avoided,
                                  std::vector<llama_token_data> & candidates);

    AnswerGrammar take_grammar_source() { return grammar_ ? grammar_->take_source() : AnswerGrammar(); }

private:
    int32_t choose(const float * logits, const std::vector<int32_t> & avoided,
                   std::vector<llama_token_data> & candidates, bool within_grammar);
    int32_t best_allowed(std::vector<llama_token_data> & candidates) const;
    bool grammar_allows(int32_t token) const;
    bool keeps_text_valid(int32_t token) const;

    const Model & model_;
    int32_t vocabulary_size_;
    llama_sampler_ptr chain_; // Null means greedy sampling on the logits as they are.
    bool is_greedy_;
    std::optional<Grammar> grammar_;
    std::optional<Utf8Check> text_; // Under a JSON schema or a regex, this has seen the answer so far.
    std::vector<llama_logit_bias> biases_;
};

} // namespace ggml_paged
