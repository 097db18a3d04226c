// What the engine reports about each new token: its text, cut at stop strings, and its log-probability.
#pragma once

#include "ggml_paged/engine.h"

#include <string>
#include <vector>

namespace ggml_paged {

struct TokenReport {
    int64_t request;
    int32_t token;
    std::string text;
    float logprob = 0;
    std::vector<int32_t> top_tokens;
    std::vector<float> top_logprobs;

    // Fills in the log-probabilities from the model's own logits, before any sampler.
    void add_logprobs(const float * logits, int32_t vocabulary_size, int32_t top_count);
};

// Passes a request's text through, but holds back any ending that may turn out to be the start of a stop string.
class StopFilter {
public:
    explicit StopFilter(const ggml_paged_engine_request & request);

    bool is_active() const { return !stops_.empty(); }
    bool has_stopped() const { return stopped_; }

    // Adds one token's text, and returns the text that can now be released, which ends before any stop string.
    std::string add(const std::string & piece, bool is_last);

private:
    std::vector<std::string> stops_;
    std::string held_;
    bool stopped_ = false;
};

} // namespace ggml_paged
