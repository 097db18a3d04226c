// What the engine reports about each new token: its text, cut at stop strings, and its log-probability.
#pragma once

#include "cpp/common/logprobs.h"
#include "ggml_paged/engine.h"

#include <string>
#include <vector>

namespace ggml_paged {

struct TokenReport {
    int64_t request;
    int32_t token;
    std::string text;
    Logprobs logprobs; // These are from the model's own logits, before any sampler.
    bool is_prompt = false;
};

// Passes a request's text through, but holds back any ending that may turn out to be the start of a stop string.
class StopFilter {
public:
    // The text ends at any of the request's stop strings, and at any of `more`.
    StopFilter(const ggml_paged_engine_request & request, std::vector<std::string> more);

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
