// Chooses how many tokens a step computes while requests decode, so that prefill does not stall them.
#pragma once

#include "cpp/common/export.h"
#include "ggml_paged/scheduler.h"

namespace ggml_paged {

// This is the token budget of Sarathi-Serve. It follows from the times of the latest steps, and not from a profile made
// beforehand, because a token's cost grows with its position and with the load on the machine.
class GGML_PAGED_CLASS_API TokenBudget {
public:
    // `target_tbt` is as in ggml_paged_scheduler_params. Throws if it is invalid.
    TokenBudget(int32_t batch_tokens, double target_tbt);

    // Returns the most tokens for a step in which `decode_tokens` are for decoding requests. Those count against it.
    int32_t step_tokens(int32_t decode_tokens) const;

    void record_step(int32_t decode_tokens, int32_t prefill_tokens, double seconds);

    // Makes the automatic target one whole micro-batch, however long it takes. That suits a GPU, which computes it in
    // tens of milliseconds, and where smaller steps would cost more graphs than stock builds.
    void use_micro_batches(int32_t tokens) { micro_batch_tokens_ = tokens; }

private:
    void record_decode(int32_t tokens, double seconds);
    double prefill_allowance() const;
    double prefill_token_seconds() const { return prefill_seconds_ / prefill_tokens_; }

    int32_t batch_tokens_;
    int32_t micro_batch_tokens_ = 0;
    double target_tbt_;

    // This is the time of the latest step that had no prefill. It is valid for a limited number of further steps.
    double decode_seconds_ = 0;
    int32_t valid_steps_ = 0;

    // The smallest decode steps show what any step costs, which is mostly the time to read the weights.
    int32_t smallest_step_tokens_ = INT32_MAX;
    double smallest_step_seconds_ = 0;

    // Each step with prefill halves these sums before it adds to them.
    double prefill_seconds_ = 0;
    double prefill_tokens_ = 0;
};

} // namespace ggml_paged
