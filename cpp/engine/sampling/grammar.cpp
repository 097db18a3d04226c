#include "cpp/engine/sampling/grammar.h"

#include "cpp/common/arguments.h"
#include "cpp/engine/errors.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int64_t max_grammar_bytes = 1 << 20;
constexpr size_t max_tag_bytes = 256;

bool is_lazy(const ToolRules & rules) {
    return !rules.trigger_patterns.empty() || !rules.trigger_tokens.empty();
}

llama_sampler_ptr parse(const Model & model, const ToolRules & rules) {
    if (!model.has_tokenizer()) {
        fail(GGML_PAGED_UNSUPPORTED, "this model has no tokenizer, so it cannot follow a grammar");
    }
    require_range(static_cast<int64_t>(rules.grammar.size()), 1, max_grammar_bytes, "the grammar's length");
    std::vector<const char *> patterns;
    patterns.reserve(rules.trigger_patterns.size());
    for (const std::string & pattern : rules.trigger_patterns) {
        patterns.push_back(pattern.c_str());
    }
    const llama_vocab * vocabulary = llama_model_get_vocab(&model.get());
    const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
    llama_sampler_ptr sampler(is_lazy(rules)
                                  ? llama_sampler_init_grammar_lazy_patterns(
                                        vocabulary, rules.grammar.c_str(), "root", patterns.data(), patterns.size(),
                                        rules.trigger_tokens.data(), rules.trigger_tokens.size())
                                  : llama_sampler_init_grammar(vocabulary, rules.grammar.c_str(), "root"));
    if (!sampler) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the grammar is not valid GBNF with a rule named root: ", errors.cause());
    }
    return sampler;
}

} // namespace

Grammar::Grammar(const Model & model, const std::string & text) : Grammar(model, ToolRules{text, {}, {}, "", "", {}}) {}

Grammar::Grammar(const Model & model, const ToolRules & rules) : model_(model), sampler_(parse(model, rules)) {
    if (is_lazy(rules)) {
        reasoning_start_ = rules.reasoning_start;
        reasoning_ends_ = rules.reasoning_ends;
        for (const char character : rules.generation_prompt) {
            follow_reasoning({character});
        }
        return;
    }
    source_ = {rules.grammar, rules.generation_prompt};
    if (!rules.generation_prompt.empty()) {
        for (const int32_t token : model.tokenize_continuation(rules.generation_prompt)) {
            if (!accept(token)) {
                fail(GGML_PAGED_UNSUPPORTED,
                     "llama.cpp's grammar for this chat template does not fit the reply's start");
            }
        }
    }
}

void Grammar::apply(llama_token_data_array & candidates) const {
    if (!is_reasoning_) {
        llama_sampler_apply(sampler_.get(), &candidates);
    }
}

bool Grammar::accept(int32_t token) {
    return try_or_skip([&] {
        const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
        if (!is_reasoning_) {
            llama_sampler_accept(sampler_.get(), token);
        }
        follow_reasoning(reasoning_start_.empty() ? "" : model_.piece_of(token));
    });
}

// The tag that ends the reasoning may itself be a trigger, so the grammar is shown that tag.
void Grammar::follow_reasoning(const std::string & piece) {
    recent_text_ += piece;
    const auto take = [&](const std::string & tag) {
        const size_t at = tag.empty() ? std::string::npos : recent_text_.find(tag);
        recent_text_.erase(0, at != std::string::npos ? at + tag.size() : 0);
        return at != std::string::npos;
    };
    is_reasoning_ = is_reasoning_ || (!reasoning_ends_.empty() && take(reasoning_start_));
    for (const std::string & tag : reasoning_ends_) {
        if (is_reasoning_ && take(tag)) {
            is_reasoning_ = false;
            for (const int32_t token : model_.tokenize_continuation(tag)) {
                llama_sampler_accept(sampler_.get(), token);
            }
        }
    }
    recent_text_.erase(0, recent_text_.size() - std::min(recent_text_.size(), max_tag_bytes));
}

} // namespace ggml_paged
