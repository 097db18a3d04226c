#include "cpp/scheduler/drafts/drafter.h"

#include <algorithm>
#include <cmath>

namespace ggml_paged {
namespace {

// No step is so cheap that a token with a lower chance would pay.
constexpr double min_chance = 0.03;

// Answers share their templates and phrases, so a long match with an earlier answer often leads nowhere. A guess from
// one is only this much longer than the run of guesses that have just been right, unless it has forced tokens.
constexpr size_t unproven_tokens = 2;

// A forced text can still be split into other tokens than those that were guessed.
constexpr double forced_log_odds = 3;

// The weights are a logistic regression on 48 answers of SmolLM2-1.7B: edits, quotations, JSON and open questions.
double log_odds_of(const SuffixMatches::Guess & guess) {
    return -4.8 + 0.61 * std::log2(guess.longest) + 4.67 * guess.share + 0.73 * std::log2(guess.count) -
           (guess.is_of_other_requests ? 0.65 : 0);
}

} // namespace

Drafter::Drafter(int32_t limit, std::optional<std::string> salt, const Tokens & prompt, const Tokens & prediction,
                 std::unique_ptr<GrammarLookahead> grammar)
    : limit_(std::min(limit, max_drafts)), salt_(std::move(salt)), grammar_(std::move(grammar)) {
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

void Drafter::draft(const Tokens & text, const Tokens & earlier_answers, const Tokens & end_tokens, size_t fair_share) {
    learn(text);
    length_ = text.size();
    tokens_.clear();
    log_odds_.clear();
    tokens_.reserve(limit_);
    log_odds_.reserve(limit_);
    all_right_ = 1;
    if (grammar_ && !grammar_->start_after(text)) {
        grammar_.reset();
    }
    if (grammar_) {
        draft_under_grammar(text, earlier_answers, end_tokens, fair_share);
        return;
    }
    SuffixMatches matches = matches_of(text, text, earlier_answers);
    while (const std::optional<SuffixMatches::Guess> guess = matches.next()) {
        if (is_unproven(*guess) || !try_to_add(guess->token, log_odds_of(*guess), end_tokens)) {
            return;
        }
    }
}

// An allowed match comes first, because it knows better than the tokenizer how the model spells a forced text. The end
// of such a text is often joined to what follows, as a key's quote is to its colon, so a recent token is tried there.
void Drafter::draft_under_grammar(const Tokens & text, const Tokens & earlier_answers, const Tokens & end_tokens,
                                  size_t most) {
    const auto is_allowed = [&](int32_t token) { return grammar_->allows(token); };
    Tokens suffix(text.end() - std::min<int64_t>(SuffixMatches::max_length, static_cast<int64_t>(text.size())),
                  text.end());
    std::optional<SuffixMatches> matches;
    bool has_met_forced_text = false;
    for (Tokens forced;;) {
        if (forced.empty()) {
            forced = grammar_->forced_tokens();
            has_met_forced_text |= !forced.empty();
        }
        if (!matches) {
            matches.emplace(matches_of(suffix, text, earlier_answers));
        }
        matches->keep_if(is_allowed);
        int32_t token = -1;
        double log_odds = forced_log_odds;
        if (const std::optional<SuffixMatches::Guess> guess = matches->next()) {
            if (!has_met_forced_text && is_unproven(*guess)) {
                return;
            }
            token = guess->token;
            log_odds = forced.empty() ? log_odds_of(*guess) : forced_log_odds;
        } else if (!forced.empty()) {
            const auto recent =
                forced.size() == 1 ? std::find_if(suffix.rbegin(), suffix.rend(), is_allowed) : suffix.rend();
            token = recent != suffix.rend() ? *recent : forced.front();
            matches.reset();
        }
        if (!is_allowed(token) || !try_to_add(token, log_odds, end_tokens) || tokens_.size() >= most ||
            !grammar_->advance(token)) {
            return;
        }
        suffix.push_back(token);
        forced.erase(forced.begin(), !forced.empty() && token == forced.front() ? forced.begin() + 1 : forced.end());
    }
}

SuffixMatches Drafter::matches_of(const Tokens & suffix, const Tokens & text, const Tokens & earlier_answers) const {
    SuffixMatches matches(suffix);
    matches.search(prediction_, false);
    matches.search(text, false);
    matches.search(earlier_answers, true);
    return matches;
}

bool Drafter::is_unproven(const SuffixMatches::Guess & guess) const {
    return guess.is_of_other_requests && tokens_.size() >= unproven_tokens + right_in_a_row_;
}

// Returns false if the guess is to end, either before this token or after it.
bool Drafter::try_to_add(int32_t token, double log_odds, const Tokens & end_tokens) {
    if (token < 0 || std::binary_search(end_tokens.begin(), end_tokens.end(), token)) {
        return false;
    }
    tokens_.push_back(token);
    log_odds_.push_back(log_odds);
    all_right_ *= chance(tokens_.size() - 1);
    return all_right_ > min_chance && static_cast<int32_t>(tokens_.size()) < limit_;
}

} // namespace ggml_paged
