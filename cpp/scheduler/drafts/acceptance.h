// Estimates how often a draft model is right about one request's next token.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace ggml_paged {

// A draft model's guesses are known only where a step has checked them. Old outcomes therefore fade, so that a request
// whose drafts have stopped tries one again now and then.
class Acceptance {
public:
    // Returns the chance that a draft is right, if all before it are.
    double chance() const { return (accepted_ + prior_accepted) / (accepted_ + rejected_ + prior_checked); }

    // The planned step follows `length` tokens, and has this many drafts.
    void expect(int32_t length, int32_t drafts) {
        length_ = length;
        drafts_ = drafts;
    }

    // Learns from the request's length after that step. A step that did not run teaches nothing.
    void learn(int32_t length) {
        if (const int32_t drafts = std::exchange(drafts_, none); drafts != none && length > length_) {
            const int32_t accepted = std::min(length - length_ - 1, drafts);
            const double kept = drafts > 0 ? kept_after_drafts : kept_otherwise;
            accepted_ = kept * accepted_ + accepted;
            rejected_ = kept * rejected_ + (accepted < drafts ? 1 : 0);
        }
    }

private:
    static constexpr double prior_accepted = 1.5;
    static constexpr double prior_checked = 2;
    static constexpr double kept_after_drafts = 0.95;
    static constexpr double kept_otherwise = 0.985;
    static constexpr int32_t none = -1;

    double accepted_ = 0;
    double rejected_ = 0;
    int32_t length_ = 0;
    int32_t drafts_ = none;
};

} // namespace ggml_paged
