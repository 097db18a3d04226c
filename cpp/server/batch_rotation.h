// Gives fair turns to requests that llama-server cannot put into one batch.
#pragma once

#include "cpp/scheduler/planner.h"
#include "cpp/server/slots.h"

#include <algorithm>

namespace ggml_paged {

class BatchRotation {
public:
    explicit BatchRotation(int32_t slots) : last_steps_(slots) {}

    // A new request waits behind those that were left out before it came.
    void on_launch(int32_t slot) { last_steps_[slot] = step_ - 1; }

    // The server cannot batch different kinds of task, nor adapters that it must set for the whole context. This takes
    // the requests whose turn it is not out of the planned step, which must not be empty.
    void keep_one_batch(Planner & planner, Slots & slots) {
        const std::vector<Planner::Grant> & grants = planner.grants();
        const int32_t leader = next_leader(grants);
        slots.apply_adapters(leader);
        for (size_t i = grants.size(); i-- > 0;) {
            const int32_t slot = grants[i].request->sequence;
            if (slot == leader || slots.can_batch_together(leader, slot)) {
                last_steps_[slot] = step_;
            } else {
                planner.revoke(*grants[i].request);
            }
        }
    }

private:
    // A turn has several steps, because llama.cpp reserves its graph again whenever the context's adapters change.
    static constexpr int64_t steps_per_turn = 8;

    // Begins a step, and returns the slot that the others must be able to batch with.
    int32_t next_leader(const std::vector<Planner::Grant> & grants) {
        const auto [longest_ago, latest] = std::minmax_element(
            grants.begin(), grants.end(), [&](const auto & a, const auto & b) { return last_step(a) < last_step(b); });
        const bool turn_goes_on = last_step(*latest) == step_ && step_ - turn_start_ < steps_per_turn;
        turn_start_ = turn_goes_on ? turn_start_ : step_;
        ++step_;
        return (turn_goes_on ? latest : longest_ago)->request->sequence;
    }

    int64_t last_step(const Planner::Grant & grant) const { return last_steps_[grant.request->sequence]; }

    std::vector<int64_t> last_steps_; // [slot]
    int64_t step_ = 0;
    int64_t turn_start_ = 0;
};

} // namespace ggml_paged
