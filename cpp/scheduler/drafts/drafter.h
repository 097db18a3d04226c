// Guesses one request's next tokens without a model, as SuffixDecoding does, and says how likely each guess is.
#pragma once

#include "cpp/common/export.h"
#include "cpp/scheduler/drafts/grammar_lookahead.h"
#include "cpp/scheduler/drafts/suffix_matches.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace ggml_paged {

// A guess continues the longest suffix of the request's text that has occurred before: in that text, in the answer that
// the client predicts, or in earlier answers. Under a grammar, it has the forced tokens and no forbidden ones.
class GGML_PAGED_CLASS_API Drafter {
public:
    using Tokens = std::vector<int32_t>;

    // A step has at most this many draft tokens, for all of its requests together.
    static constexpr int32_t max_drafts = 32;

    // Only requests with the same `salt` learn from each other's answers. A private request has none.
    Drafter(int32_t limit, std::optional<std::string> salt, const Tokens & prompt, const Tokens & prediction,
            std::unique_ptr<GrammarLookahead> grammar = nullptr);

    int32_t limit() const { return limit_; }
    const std::optional<std::string> & salt() const { return salt_; }

    // Learns from how `text` has gone on since the last call, and then guesses what follows it. A guess ends before any
    // of `end_tokens`, which must be sorted, and before any negative token. A grammar is slow to follow, so under one
    // a guess has at most `fair_share` tokens.
    void draft(const Tokens & text, const Tokens & earlier_answers, const Tokens & end_tokens,
               size_t fair_share = max_drafts);

    const Tokens & tokens() const { return tokens_; }

    // Returns the chance that this token is right, if all before it are.
    double chance(size_t index) const;

    // Returns the answer in `text`, after enough of its prompt that the answer's first token can be found by it.
    static Tokens answer_in(const Tokens & text, int32_t prompt_length);

private:
    void learn(const Tokens & text);
    void draft_under_grammar(const Tokens & text, const Tokens & earlier_answers, const Tokens & end_tokens,
                             size_t most);
    SuffixMatches matches_of(const Tokens & suffix, const Tokens & text, const Tokens & earlier_answers) const;
    bool is_unproven(const SuffixMatches::Guess & guess) const;
    bool try_to_add(int32_t token, double log_odds, const Tokens & end_tokens);

    int32_t limit_;
    std::optional<std::string> salt_;
    Tokens prediction_;
    std::unique_ptr<GrammarLookahead> grammar_;

    // These describe the latest guess, which follows a text of `length_` tokens.
    size_t length_ = 0;
    Tokens tokens_;
    std::vector<double> log_odds_;
    double all_right_ = 1; // This is the chance that all of its tokens are right.

    // This is added to each guess's log-odds. It follows how often the request's guesses have been right.
    double bias_ = 0;
    double evidence_ = 0;

    size_t right_in_a_row_ = 0; // This many of the latest guessed tokens were right.
};

} // namespace ggml_paged
