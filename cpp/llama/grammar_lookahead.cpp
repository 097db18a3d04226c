#include "cpp/llama/grammar_lookahead.h"

#include "cpp/common/error.h"
#include "cpp/llama/continuation.h"

#include <llama-grammar.h>
#include <llama-vocab.h>
#include <unicode.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

namespace ggml_paged {
namespace {

using Tokens = std::vector<int32_t>;

// Each character costs time for each of the parser's stacks, and an ambiguous grammar can have thousands.
constexpr size_t max_stacks = 64;

constexpr size_t max_forced_bytes = 128;

Tokens tokenize_continuation(const llama_vocab & vocabulary, const std::string & text) {
    const auto tokenize = [&](const std::string & all) { return vocabulary.tokenize(all, false, true); };
    return tokens_of_continuation(text, tokenize).value_or(Tokens());
}

// Returns the character that all stacks ask for, if there is only one.
std::optional<uint32_t> forced_character(const llama_grammar_stacks & stacks) {
    const auto asks_for_it = [&](const llama_grammar_stack & stack) {
        const llama_grammar_element * next = stack.empty() ? nullptr : stack.back();
        return next != nullptr && next->type == LLAMA_GRETYPE_CHAR && next[1].type != LLAMA_GRETYPE_CHAR_ALT &&
               next[1].type != LLAMA_GRETYPE_CHAR_RNG_UPPER && next->value == stacks.front().back()->value;
    };
    if (stacks.empty() || stacks.size() > max_stacks || !std::all_of(stacks.begin(), stacks.end(), asks_for_it)) {
        return std::nullopt;
    }
    return stacks.front().back()->value;
}

class LlamaLookahead final : public GrammarLookahead {
public:
    LlamaLookahead(const llama_vocab & vocabulary, AnswerGrammar source, size_t prompt_length)
        : vocabulary_(vocabulary), source_(std::move(source)), length_(prompt_length) {}

    // A context shift makes the text shorter, and the answer's new tokens can then no longer be found in it.
    bool start_after(const Tokens & text) override {
        if (text.size() < length_ || (!grammar_ && !parse())) {
            return false;
        }
        grammar_->stacks = stacks_;
        grammar_->partial_utf8 = partial_utf8_;
        return follow({text.begin() + static_cast<int64_t>(std::exchange(length_, text.size())), text.end()});
    }

    // llama.cpp allows an end token where the grammar is complete, but no draft may hold one. It aborts on no stacks.
    bool allows(int32_t token) const override {
        if (token < 0 || vocabulary_.is_eog(token) || grammar_->stacks.empty()) {
            return false;
        }
        llama_token_data candidate = {token, 0, 0};
        llama_token_data_array candidates = {&candidate, 1, -1, false};
        llama_grammar_apply_impl(*grammar_, &candidates);
        return candidate.logit != -INFINITY;
    }

    bool advance(int32_t token) override {
        return try_or_skip([&] { llama_grammar_accept_impl(*grammar_, token); }) &&
               grammar_->stacks.size() <= max_stacks;
    }

    Tokens forced_tokens() override {
        if (grammar_->partial_utf8.n_remain != 0 || !forced_character(grammar_->stacks)) {
            return {};
        }
        llama_grammar_stacks before = grammar_->stacks;
        Tokens tokens;
        try_or_skip([&] { tokens = tokenize_continuation(vocabulary_, take_forced_text()); });
        grammar_->stacks = std::move(before);
        return tokens;
    }

private:
    // The grammar is parsed only for a first draft, which most requests of a large batch never have.
    bool parse() {
        Tokens start;
        const bool is_parsed = try_or_skip([&] {
            grammar_.reset(
                llama_grammar_init_impl(&vocabulary_, source_.gbnf.c_str(), "root", false, nullptr, 0, nullptr, 0));
            start = tokenize_continuation(vocabulary_, source_.generation_prompt);
        });
        source_ = {};
        return is_parsed && grammar_ && grammar_->stacks.size() <= max_stacks && follow(start);
    }

    bool follow(const Tokens & tokens) {
        const auto goes_past = [&](int32_t token) { return allows(token) && advance(token); };
        if (!std::all_of(tokens.begin(), tokens.end(), goes_past)) {
            return false;
        }
        stacks_ = grammar_->stacks;
        partial_utf8_ = grammar_->partial_utf8;
        return true;
    }

    std::string take_forced_text() {
        std::string text;
        while (const auto next = text.size() < max_forced_bytes ? forced_character(grammar_->stacks) : std::nullopt) {
            text += unicode_cpt_to_utf8(*next);
            llama_grammar_accept(grammar_.get(), *next);
        }
        return text;
    }

    const llama_vocab & vocabulary_;
    AnswerGrammar source_;
    std::unique_ptr<llama_grammar, decltype(&llama_grammar_free_impl)> grammar_{nullptr, llama_grammar_free_impl};

    // This is the parser's state after the text's first `length_` tokens.
    size_t length_;
    llama_grammar_stacks stacks_;
    llama_partial_utf8 partial_utf8_{};
};

} // namespace

// llguidance's grammars are not GBNF.
std::unique_ptr<GrammarLookahead> lookahead_for(const llama_vocab & vocabulary, AnswerGrammar grammar,
                                                size_t prompt_length) {
    if (grammar.gbnf.empty() || grammar.gbnf.rfind("%llguidance", 0) == 0 ||
        vocabulary.get_type() == LLAMA_VOCAB_TYPE_NONE) {
        return nullptr;
    }
    return std::make_unique<LlamaLookahead>(vocabulary, std::move(grammar), prompt_length);
}

} // namespace ggml_paged
