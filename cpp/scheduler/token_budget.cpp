#include "cpp/scheduler/token_budget.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"

#include <algorithm>
#include <cmath>

namespace ggml_paged {
namespace {

// However low the target is, prompts get this many tokens. A shorter chunk is also too short to be timed.
constexpr int32_t min_chunk_tokens = 16;

// After this many steps with prefill comes a step without, which measures what the decoding requests cost by
// themselves.
constexpr int32_t steps_between_measurements = 16;

// By default a step's prefill may take this many times the fixed cost of a step. The extra steps then add at most the
// inverse of this to the time of prefill.
constexpr double fixed_costs_per_chunk = 8;

// The sizes are 32, 48, 64, 96, 128, 192 and so on. They are multiples of the matmul's tiles, and they are few, because
// llama.cpp rebuilds its graph whenever the number of tokens changes.
int64_t next_size(int64_t size) {
    const bool is_power_of_two = (size & (size - 1)) == 0;
    return size + (is_power_of_two ? size / 2 : size / 3);
}

} // namespace

TokenBudget::TokenBudget(int32_t batch_tokens, double target_tbt)
    : batch_tokens_(batch_tokens), target_tbt_(target_tbt) {
    if (target_tbt != GGML_PAGED_TARGET_TBT_AUTO && !(target_tbt >= 0 && std::isfinite(target_tbt))) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "target_tbt is ", target_tbt,
             " but must be a number of seconds, 0 for no target, or -1 for an automatic one");
    }
}

int32_t TokenBudget::step_tokens(int32_t decode_tokens) const {
    if (target_tbt_ == 0 || decode_tokens == 0) {
        return batch_tokens_;
    }
    if (micro_batch_tokens_ > 0 && target_tbt_ == GGML_PAGED_TARGET_TBT_AUTO) {
        return std::min(round_up(decode_tokens + min_chunk_tokens, micro_batch_tokens_), batch_tokens_);
    }
    if (valid_steps_ == 0) {
        return decode_tokens;
    }
    const double chunk = prefill_seconds_ > 0 ? prefill_allowance() / prefill_token_seconds() : 0;
    int64_t size = 32;
    while (size < batch_tokens_ &&
           (size < decode_tokens + min_chunk_tokens || static_cast<double>(next_size(size)) <= decode_tokens + chunk)) {
        size = next_size(size);
    }
    return static_cast<int32_t>(std::min<int64_t>(size, batch_tokens_));
}

// Returns the seconds that a step may spend on prefill. By default that is at least as long as the step spends on
// decode, so that many slow streams do not starve a prompt.
double TokenBudget::prefill_allowance() const {
    if (target_tbt_ > 0) {
        return target_tbt_ - decode_seconds_;
    }
    // A decoded token costs at least what a prefilled one does.
    const double fixed_cost = smallest_step_seconds_ - smallest_step_tokens_ * prefill_token_seconds();
    return std::max(fixed_costs_per_chunk * fixed_cost, decode_seconds_);
}

void TokenBudget::record_step(int32_t decode_tokens, int32_t prefill_tokens, double seconds) {
    if (prefill_tokens == 0 && decode_tokens > 0) {
        record_decode(decode_tokens, seconds);
        return;
    }
    valid_steps_ = decode_tokens > 0 ? std::max(valid_steps_ - 1, 0) : 0;
    if (prefill_tokens >= min_chunk_tokens) {
        // Prefill is charged at least a quarter of the step, because requests may have ended since decode was timed.
        const double own_seconds = decode_tokens > 0 ? std::max(seconds - decode_seconds_, seconds / 4) : seconds;
        prefill_seconds_ = prefill_seconds_ / 2 + own_seconds;
        prefill_tokens_ = prefill_tokens_ / 2 + prefill_tokens;
    }
}

void TokenBudget::record_decode(int32_t tokens, double seconds) {
    decode_seconds_ = seconds;
    valid_steps_ = steps_between_measurements;
    if (tokens < smallest_step_tokens_) {
        smallest_step_tokens_ = tokens;
        smallest_step_seconds_ = seconds;
    } else if (tokens == smallest_step_tokens_ || seconds < smallest_step_seconds_) {
        smallest_step_seconds_ += (seconds - smallest_step_seconds_) / 4;
    }
}

} // namespace ggml_paged
