#pragma once

#include "cpp/cache/tables.h"
#include "cpp/scheduler/request.h"

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

namespace ggml_paged {

// Decides what each batch computes. There are no phases: every request has some tokens whose KV is not computed yet,
// and catches up under one budget. ggml_paged/scheduler.h describes the operations.
//
// The running request of the last rank is preempted first, and each request fits the pool alone, so that of the first
// rank always advances. A rank never changes, and only so many later arrivals can outrank it, so every request ends.
class GGML_PAGED_API Scheduler {
public:
    using Step = std::vector<ggml_paged_chunk>;

    Scheduler(std::shared_ptr<Tables> tables, const ggml_paged_scheduler_params & params);
    Scheduler(const Scheduler &) = delete;
    Scheduler & operator=(const Scheduler &) = delete;
    ~Scheduler();

    int64_t submit(const ggml_paged_request & given);
    void abort(int64_t id);
    void set_draft(int64_t id, const int32_t * tokens, int32_t count);
    void stop_after(int64_t id, int32_t generated);

    const Step & next_step();
    const Step & step() const { return step_; }
    void commit(const int32_t * sampled, int32_t count);
    void cancel_step();

    // Null once it has finished.
    const Request * unfinished(int64_t id) const;

    bool has_result() const { return !finished_.empty(); }
    std::optional<ggml_paged_result> take_result();
    ggml_paged_scheduler_stats stats() const;

private:
    using Queue = std::map<Rank, Request>;

    // The KV of a finished request, for others to fork from.
    struct Kept {
        Prefix text;
        int32_t sequence;
        int32_t computed;
    };

    // What the step being planned has left to give.
    struct Budget {
        int32_t tokens;
        int64_t promised_blocks = 0;
    };

    // How a waiting request would start.
    struct Start {
        int32_t tokens = 0; // that need no computing
        std::optional<int32_t> fork_of;
        int64_t blocks = 0; // of the spare ones, to hold all its tokens
        bool waits = false; // for a running request that is about to compute more of them
    };

    // planning.cpp
    void plan_step();
    void make_way_for_priority();
    void continue_running(Budget & budget);
    void admit_waiting(Budget & budget);
    Start find_start(const Request & request) const;
    void consider_parent(const Request & request, Start & start) const;
    bool another_computes(const Request & request, int32_t tokens) const;
    bool has_room_for(const Start & start, const Budget & budget) const;
    bool admit(Request & request, const Start & start, Budget & budget);
    int64_t spare_blocks(const Budget & budget) const;
    int64_t blocks_for(const Request & request, int32_t tokens) const;
    void schedule(Request & request, Budget & budget);

    // scheduler.cpp
    void preempt(Request & request);
    bool drop_a_kept_one();
    void release_sequence(int32_t sequence);
    void move(Request & request, Request::State state);
    Queue & queue_of(Request::State state);
    Request & find(int64_t id);
    void check_commit(const int32_t * sampled, int32_t count) const;
    void advance(Request & request, const ggml_paged_chunk & chunk, const int32_t * sampled, double now);
    void withdraw_if_private(const Request & request);
    void finish(Request & request);
    void require_step(bool open, const char * action) const;

    std::shared_ptr<Tables> tables_;
    int32_t batch_tokens_;
    int32_t ageing_steps_;
    int32_t watermark_blocks_ = 0;
    bool shares_;

    Queue waiting_;
    Queue running_;
    Queue finished_; // ranked anew, by when they ended
    std::unordered_map<int64_t, Request *> by_id_;
    std::map<int64_t, Kept> kept_;
    std::vector<int32_t> free_sequences_; // a heap, lowest on top
    int64_t next_id_ = 0;

    Step step_; // empty between steps
    std::vector<Request *> step_requests_;
    std::vector<const Request *> prefilling_; // those of the step that will complete a block of their prompts
    double step_start_ = 0;
    double token_seconds_ = 0;

    std::vector<int32_t> taken_tokens_;
    ggml_paged_scheduler_stats stats_{};
};

} // namespace ggml_paged
