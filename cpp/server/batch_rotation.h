// Gives fair turns to requests that llama-server cannot put into one batch.
#pragma once

#include "cpp/scheduler/planner.h"

#include <algorithm>

namespace ggml_paged {

class BatchRotation {
public:
    explicit BatchRotation(int32_t slots) : last_steps_(slots) {}

    // A new request waits behind those that were left out before it came.
    void on_launch(int32_t slot) { last_steps_[slot] = step_ - 1; }

    // Begins a step, and returns the slot with which all others in the step must batch. `grants` must not be empty.
    int32_t next_leader(const std::vector<Planner::Grant> & grants) {
        const auto [longest_ago, latest] = std::minmax_element(
            grants.begin(), grants.end(), [&](const auto & a, const auto & b) { return last_step(a) < last_step(b); });
        const bool turn_goes_on = last_step(*latest) == step_ && step_ - turn_start_ < steps_per_turn;
        turn_start_ = turn_goes_on ? turn_start_ : step_;
        ++step_;
        return (turn_goes_on ? latest : longest_ago)->request->sequence;
    }

    // Call this method for each slot that runs in the step.
    void on_step(int32_t slot) { last_steps_[slot] = step_; }

private:
    // A turn has several steps, because llama.cpp reserves its graph again whenever the context's adapters change.
    static constexpr int64_t steps_per_turn = 8;

    int64_t last_step(const Planner::Grant & grant) const { return last_steps_[grant.request->sequence]; }

    std::vector<int64_t> last_steps_; // [slot]
    int64_t step_ = 0;
    int64_t turn_start_ = 0;
};

} // namespace ggml_paged
