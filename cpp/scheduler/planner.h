#pragma once

#include "cpp/scheduler/runtime.h"

#include <map>
#include <vector>

namespace ggml_paged {

// The policy: which requests run in the next step, and with how many tokens. There are no phases: every request has
// some tokens whose KV is not computed yet, and catches up under one budget.
//
// The running request of the last rank is preempted first, and each request fits the pool alone, so that of the first
// rank always advances. A rank never changes, and only so many later arrivals can outrank it, so every request ends.
class GGML_PAGED_API Planner {
public:
    using Queue = std::map<Rank, Request>;

    struct Grant {
        Request * request;
        int32_t tokens; // from `request->computed` on
        int32_t drafts; // after those
    };

    // Throws on bad `params`.
    Planner(Runtime & runtime, int32_t blocks, int32_t block_size, const ggml_paged_scheduler_params & params);

    // For the Rank of a request that arrives now.
    int64_t arrival(int32_t priority) const { return steps_ - int64_t{priority} * ageing_steps_; }

    // To the queue that its state names.
    Request & add(Request request);

    // Its KV is the caller's to release.
    Queue::node_type remove(const Request & request);

    // In order of rank. The runtime must then make `promised_blocks` free.
    const std::vector<Grant> & plan();
    const std::vector<Grant> & grants() const { return grants_; }
    int64_t promised_blocks() const { return promised_blocks_; }
    bool is_prefilling() const { return !prefilling_.empty(); }
    void count_step() { ++steps_; }

    // Sends a running request back to wait.
    void pause(Request & request);
    void preempt_last();

    // Between steps: makes that many blocks available, or as many as can be.
    void free_up(int64_t blocks);

    const Queue & waiting() const { return waiting_; }
    const Queue & running() const { return running_; }
    int64_t steps() const { return steps_; }
    int64_t preemptions() const { return preemptions_; }

private:
    void plan_once();
    void make_way_for_priority();
    void continue_running();
    void admit_waiting();
    bool waits_for_another(const Request & request, const Start & start) const;
    bool has_room_for(const Start & start) const;
    bool admit(Request & request, const Start & start);
    bool next_chunk_fits(const Request & request) const;
    int64_t spare_blocks() const { return runtime_.available_blocks() - promised_blocks_; }
    void grant(Request & request);
    void move(Request & request, Request::State state);
    Queue & queue_of(const Request & request) { return request.is_running() ? running_ : waiting_; }

    Runtime & runtime_;
    int32_t block_size_;
    int32_t batch_tokens_;
    int32_t ageing_steps_;
    int32_t watermark_blocks_ = 0;

    Queue waiting_;
    Queue running_;
    int64_t steps_ = 0;
    int64_t preemptions_ = 0;

    // Of the latest step.
    std::vector<Grant> grants_;
    std::vector<const Request *> prefilling_; // those that will complete a block of their prompts
    int32_t tokens_left_ = 0;
    int64_t promised_blocks_ = 0;
};

} // namespace ggml_paged
