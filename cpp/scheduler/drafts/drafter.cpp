#include "cpp/scheduler/drafts/drafter.h"

#include "cpp/scheduler/drafts/suffix_matches.h"

#include <algorithm>
#include <cmath>

namespace ggml_paged {
namespace {

// No step is so cheap that a token with a lower chance would pay.
constexpr double min_chance = 0.03;

// Answers share their templates and phrases, so a long match with an earlier answer often leads nowhere. A guess from
// one is only this much longer than the run of guesses that have just been right.
constexpr size_t unproven_tokens = 2;

// The weights are a logistic regression on 48 answers of SmolLM2-1.7B: edits, quotations, JSON and open questions.
double log_odds_of(const SuffixMatches::Guess & guess) {
    return -4.8 + 0.61 * std::log2(guess.longest) + 4.67 * guess.share + 0.73 * std::log2(guess.count) -
           (guess.is_of_other_requests ? 0.65 : 0);
}

} // namespace

Drafter::Drafter(int32_t limit, std::optional<std::string> salt, const Tokens & prompt, const Tokens & prediction)
    : limit_(std::min(limit, max_drafts)), salt_(std::move(salt)) {
    if (!prediction.empty()) {
        prediction_ = answer_in(prompt, static_cast<int32_t>(prompt.size()));
        prediction_.insert(prediction_.end(), prediction.begin(), prediction.end());
    }
}

Drafter::Tokens Drafter::answer_in(const Tokens & text, int32_t prompt_length) {
    constexpr int32_t context = 16;
    return {text.begin() + std::clamp<int64_t>(prompt_length - context, 0, static_cast<int64_t>(text.size())),
            text.end()};
}

double Drafter::chance(size_t index) const {
    return 1 / (1 + std::exp(-log_odds_[index] - bias_));
}

// A guess is checked against the text whether or not a step computed it, so a request that gets no drafts still learns.
// Each outcome is a step of Newton's method on the bias. The evidence is capped, so that the bias can follow a change.
void Drafter::learn(const Tokens & text) {
    constexpr double prior_evidence = 1;
    constexpr double max_evidence = 5.5;
    bool is_right = true;
    right_in_a_row_ = tokens_.empty() ? 0 : right_in_a_row_;
    for (size_t i = 0; is_right && i < tokens_.size() && length_ + i < text.size(); ++i) {
        const double expected = chance(i);
        is_right = tokens_[i] == text[length_ + i];
        right_in_a_row_ = is_right ? right_in_a_row_ + 1 : 0;
        evidence_ = std::min(evidence_ + expected * (1 - expected), max_evidence);
        bias_ += ((is_right ? 1 : 0) - expected) / (prior_evidence + evidence_);
    }
}

void Drafter::draft(const Tokens & text, const Tokens & earlier_answers, const Tokens & end_tokens) {
    learn(text);
    length_ = text.size();
    tokens_.clear();
    log_odds_.clear();
    tokens_.reserve(limit_);
    log_odds_.reserve(limit_);

    SuffixMatches matches(text);
    matches.search(prediction_, false);
    matches.search(text, false);
    matches.search(earlier_answers, true);
    for (double all_right = 1; all_right > min_chance && static_cast<int32_t>(tokens_.size()) < limit_;) {
        const std::optional<SuffixMatches::Guess> guess = matches.next();
        if (!guess || guess->token < 0 || std::binary_search(end_tokens.begin(), end_tokens.end(), guess->token)) {
            return;
        }
        if (guess->is_of_other_requests && tokens_.size() >= unproven_tokens + right_in_a_row_) {
            return;
        }
        tokens_.push_back(guess->token);
        log_odds_.push_back(log_odds_of(*guess));
        all_right *= chance(tokens_.size() - 1);
    }
}

} // namespace ggml_paged
