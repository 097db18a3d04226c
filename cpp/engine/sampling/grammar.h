// Keeps one request's tokens within a grammar: the request's own, or the one for a chat's tool calls.
#pragma once

#include "cpp/engine/model.h"
#include "cpp/llama/grammar_lookahead.h"

namespace ggml_paged {

// A chat template's rules for tool calls.
struct ToolRules {
    std::string grammar;

    // With triggers the grammar is lazy: the text is free until one of them appears outside the reasoning.
    std::vector<std::string> trigger_patterns;
    std::vector<int32_t> trigger_tokens;

    std::string generation_prompt; // The prompt ends with this start of the reply, which the grammar includes.
    std::string reasoning_start;
    std::vector<std::string> reasoning_ends;
};

class Grammar {
public:
    // Both constructors throw if the grammar is not valid GBNF.
    Grammar(const Model & model, const std::string & text);
    Grammar(const Model & model, const ToolRules & rules);

    // Sets the logit of each candidate that cannot come next to -infinity.
    void apply(llama_token_data_array & candidates) const;

    // Returns false if the text has left the grammar, as it can in the token that completes a trigger.
    bool accept(int32_t token);

    // Gives up the grammar's text, for a drafter. It is empty if the grammar is lazy.
    AnswerGrammar take_source() { return std::move(source_); }

private:
    void follow_reasoning(const std::string & piece);

    const Model & model_;
    llama_sampler_ptr sampler_;
    AnswerGrammar source_;

    // Only a lazy grammar has these tags.
    std::string reasoning_start_;
    std::vector<std::string> reasoning_ends_;
    bool is_reasoning_ = false;
    std::string recent_text_; // The next tag may begin in this text.
};

} // namespace ggml_paged
