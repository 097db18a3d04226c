// The scheduling policy: which requests are admitted, which are preempted, and how many tokens each computes in a step.
#pragma once

#include "cpp/common/export.h"
#include "cpp/scheduler/drafts/speculation.h"
#include "cpp/scheduler/sequence_owner.h"
#include "cpp/scheduler/token_budget.h"

#include <map>
#include <vector>

namespace ggml_paged {

// Every request has some tokens whose KV is not computed yet, and all requests catch up under one token budget. That
// gives continuous batching and chunked prefill. A step takes the decoding requests first, and fills the rest of its
// budget with prompts. Here an answer that is recomputed after a preemption counts as a prompt.
//
// When blocks run out, the running request that ranks last is preempted. Each request fits the pool alone, so the
// request that ranks first is never held up for long. A rank never changes, and only a bounded number of later arrivals
// can outrank it, so every request ends.
class GGML_PAGED_CLASS_API Planner {
public:
    using Queue = std::map<Rank, Request>;

    // A grant is one request's share of a step's token budget.
    struct Grant {
        Request * request;
        int32_t tokens; // known tokens, from `request->computed()` on
        int32_t drafts; // draft tokens that follow them
        int64_t blocks;
        bool is_decode;
    };

    // `cache` and `sequences` must outlive the planner. Throws if `params` is invalid.
    Planner(Coordinator & cache, SequenceOwner & sequences, const ggml_paged_scheduler_params & params);

    TokenBudget & budget() { return budget_; }

    // Without this call, a request's drafter is never used.
    void enable_drafters(DraftSupport support) { speculation_.emplace(std::move(support)); }
    Speculation * speculation() { return speculation_ ? &*speculation_ : nullptr; }

    // Returns Rank::arrival for a request that arrives now.
    int64_t arrival(int32_t priority) const { return steps_ - int64_t{priority} * ageing_steps_; }

    // Queues the request. It `is_running` if its sequence has been given KV without the planner.
    Request & add(Request request, bool is_running = false);

    // Takes the request out of its queue. The caller must release the request's KV.
    Queue::node_type remove(Request & request);

    // Plans a step of at most `max_tokens`, and returns its grants in order of rank. The caller must then evict cached
    // blocks until promised_blocks() blocks are free.
    const std::vector<Grant> & plan(int32_t max_tokens = INT32_MAX);
    const std::vector<Grant> & grants() const { return grants_; }
    int64_t promised_blocks() const { return promised_blocks_; }

    // Call this after that eviction. It lets the cache move the planned step's blocks to where attention reads less.
    void compact_cache() noexcept;

    // True if the planned step is empty though requests wait, because another program has taken the pool's memory.
    bool waits_for_memory() const { return grants_.empty() && !waiting_.empty() && cache_.blocks_without_memory() > 0; }

    bool is_prefilling() const { return is_prefilling_; }

    // Takes a request out of the planned step, if it is in it.
    void revoke(Request & request);

    // Reports that the planned step has been computed. Its requests may have ended since.
    void count_step(double seconds);

    // Preempts the running request that ranks last, which must exist. No request is admitted in the rest of the step.
    void preempt_last();

    // Releases a running request's KV and sends the request back to the waiting queue, without counting a preemption.
    void requeue(Request & request);

    // Evicts kept requests, and then preempts running ones, until `blocks` blocks are available or no request holds
    // any. Call it between steps.
    void preempt_until_available(int64_t blocks);

    const Queue & waiting() const { return waiting_; }
    const Queue & running() const { return running_; }
    int64_t steps() const { return steps_; }
    int64_t preemptions() const { return preemptions_; }

private:
    // A prompt that may be computed ahead of the prompt whose turn it is.
    struct Overtaker {
        Request * request;
        int32_t uncomputed;
    };

    void plan_once();
    void begin_step();
    void preempt_for_priority();
    void continue_decoding();
    void continue_prompts();
    void add_drafts();
    Request * next_prompt();
    void let_others_overtake(const Request & leader);
    void find_overtakers(const Request & leader);
    bool try_admit(Request & request);
    bool lets_others_pass(const Request & blocked, const Start & start);
    bool admit_if_it_fits(Request & request);
    void list_if_prompt(Request & request);
    void grant_or_preempt(Request & request);
    void grant(Request & request);
    bool evict_or_preempt();

    bool first_waiting_should_preempt() const;
    bool fits_without_later_ranks(const Request & waiting, const Start & start) const;
    bool should_wait_for_prefix(const Request & request, const Start & start) const;
    bool will_complete_a_block(const Request & request) const;
    bool can_admit(const Start & start) const;
    int32_t shared_tokens(const Request & waiting, const Request & running) const;
    int32_t next_snapshot(const Request & request) const;
    int32_t next_chunk(const Request & request) const;
    bool next_chunk_fits(const Request & request) const;
    int32_t drafts_that_fit(const Request & request) const;
    int32_t drafts_within(const Request & request, int32_t drafts, int64_t blocks) const;
    int64_t spare_blocks() const { return cache_.available_blocks() - promised_blocks_; }

    void move(Request & request, bool is_running);
    Queue & queue_of(const Request & request) { return request.is_running() ? running_ : waiting_; }

    Coordinator & cache_;
    SequenceOwner & sequences_;
    int32_t block_size_;
    int32_t batch_tokens_;
    int32_t ageing_steps_;
    int32_t watermark_blocks_ = 0;
    TokenBudget budget_;
    std::optional<Speculation> speculation_;

    Queue waiting_;
    Queue running_;
    int64_t steps_ = 0;
    int64_t preemptions_ = 0;

    // The first waiting request that did not fit in the latest step, and the step since which it has been that request.
    int64_t blocked_id_ = -1;
    int64_t blocked_since_ = 0;
    int64_t held_since_ = 0; // It has let no request pass since this step.

    // These describe the step that was planned last.
    std::vector<Grant> grants_;
    std::vector<Request *> prompts_; // The running requests that do not decode: by rank, and then as they are admitted.
    std::vector<const Request *> prefilling_; // These are the prompts that will complete a block.
    size_t next_prompt_ = 0;
    std::vector<Overtaker> overtakers_;
    Rank last_examined_{}; // Admission in order of rank goes on after this waiting request.
    bool admits_ = false;
    int32_t skipped_ = 0;
    bool has_blocked_ = false; // A waiting request did not fit.
    bool is_prefilling_ = false;
    int32_t max_tokens_ = 0;
    int32_t tokens_left_ = 0;
    int64_t promised_blocks_ = 0;
    int64_t reserved_blocks_ = 0; // The running prompts will need these blocks, besides those that they were promised.
};

} // namespace ggml_paged
