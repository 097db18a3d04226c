// Estimates what a decode step costs, by its number of tokens.
#pragma once

#include "cpp/common/export.h"

#include <cstdint>

namespace ggml_paged {

// A step reads the weights once, and does arithmetic for each token. The unit is the time to read one token's weights.
struct GGML_PAGED_CLASS_API CostShape {
    double token = 0; // This is the cost of one token's arithmetic.

    // In a mixture of experts, each token picks `used_experts` of them, as a share. They are this share of its weights.
    double used_experts = 1;
    double experts_share = 0;

    double of(int32_t tokens) const;
};

// Corrects a shape's cost of a token by the clock. It compares consecutive steps of equally many requests, so that the
// load on the machine and the length of the contexts cancel out.
class GGML_PAGED_CLASS_API StepCost {
public:
    explicit StepCost(const CostShape & estimate) : estimate_(estimate), measured_(estimate) {}

    // The estimate is the same in every run.
    const CostShape & estimate() const { return estimate_; }
    const CostShape & measured() const { return measured_; }

    // `requests` is 0 for a step that did more than decode.
    void record(int32_t requests, int32_t tokens, double seconds);

private:
    CostShape estimate_;
    CostShape measured_;
    double evidence_ = 0;

    int32_t last_requests_ = 0;
    int32_t last_tokens_ = 0;
    double last_seconds_ = 0;
};

} // namespace ggml_paged
