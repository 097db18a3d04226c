#include "cpp/scheduler/drafts/step_cost.h"

#include <algorithm>
#include <cmath>

namespace ggml_paged {

// Tokens are taken to pick their experts independently.
double CostShape::of(int32_t tokens) const {
    const double experts_read = (1 - std::pow(1 - used_experts, tokens)) / used_experts;
    return 1 - experts_share + experts_share * experts_read + token * tokens;
}

// This is recursive least squares on the logarithms. A single step that was held up counts only as a moderate error.
// The cost stays low enough that a near-certain draft is still tried, since nothing else would bring it down again.
void StepCost::record(int32_t requests, int32_t tokens, double seconds) {
    constexpr double prior_evidence = 0.1;
    constexpr double max_evidence = 2;
    constexpr double max_error = 0.3;
    constexpr double min_token = 0.005;
    constexpr double max_token = 1.5;
    if (requests > 0 && requests == last_requests_ && tokens != last_tokens_ && seconds > 0 && last_seconds_ > 0) {
        const double now = measured_.of(tokens);
        const double before = measured_.of(last_tokens_);
        const double error = std::clamp(std::log(seconds / last_seconds_ * before / now), -max_error, max_error);
        const double slope = measured_.token * (tokens / now - last_tokens_ / before);
        evidence_ = std::min(evidence_ + slope * slope, max_evidence);
        const double factor = std::exp(error * slope / (prior_evidence + evidence_));
        measured_.token = std::clamp(measured_.token * factor, min_token, max_token);
    }
    last_requests_ = requests;
    last_tokens_ = tokens;
    last_seconds_ = seconds;
}

} // namespace ggml_paged
