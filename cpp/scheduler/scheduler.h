#pragma once

#include "cpp/cache/tables.h"
#include "ggml_paged/scheduler.h"

#include <list>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

namespace ggml_paged {

// Decides what each batch computes. There are no phases: every request has some tokens whose KV is not computed yet,
// and catches up under one budget. ggml_paged/scheduler.h describes the operations.
//
// Every running request is older than every waiting one. The youngest is preempted first, and each request fits the
// pool alone, so the oldest always advances. Only `submit` allocates.
class GGML_PAGED_API Scheduler {
public:
    using Step = std::vector<ggml_paged_chunk>;

    Scheduler(std::shared_ptr<Tables> tables, const ggml_paged_scheduler_params & params);
    Scheduler(const Scheduler &) = delete;
    Scheduler & operator=(const Scheduler &) = delete;
    ~Scheduler();

    int64_t submit(const ggml_paged_request & request);
    void abort(int64_t id);

    const Step & next_step();
    const Step & step() const { return step_; }
    void commit(const int32_t * sampled, int32_t count);
    void cancel_step();

    std::optional<ggml_paged_result> take_result();
    ggml_paged_scheduler_stats stats() const;

private:
    enum class State : uint8_t { waiting, running, finished };

    struct Request {
        int64_t id = 0;
        std::vector<int32_t> tokens; // the prompt, then the new ones
        std::vector<int32_t> stop_tokens;
        int32_t prompt_length = 0;
        int32_t max_tokens = 0;
        State state = State::waiting;
        int32_t sequence = 0; // while running
        int32_t computed = 0; // tokens whose KV is in the cache

        int32_t uncomputed() const { return static_cast<int32_t>(tokens.size()) - computed; }
        int32_t generated() const { return static_cast<int32_t>(tokens.size()) - prompt_length; }
        bool stopped() const;
    };

    using Queue = std::list<Request>;

    // What the step being planned has left to give.
    struct Budget {
        int32_t tokens;
        int64_t promised_blocks = 0;
    };

    void continue_running(Budget & budget);
    void admit_waiting(Budget & budget);
    int64_t spare_blocks(const Budget & budget) const;
    int64_t blocks_for_chunk(const Request & request, const Budget & budget) const;
    void schedule(const Request & request, Budget & budget);
    void preempt_youngest();
    void release_sequence(Request & request);
    void require_step(bool open, const char * action) const;
    void check_commit(const int32_t * sampled, int32_t count) const;

    std::shared_ptr<Tables> tables_;
    int32_t batch_tokens_;
    int32_t watermark_blocks_ = 0;

    Queue waiting_; // each oldest first
    Queue running_;
    Queue finished_;
    std::unordered_map<int64_t, Queue::iterator> by_id_;
    std::vector<int32_t> free_sequences_; // a heap, lowest on top
    int64_t next_id_ = 0;

    Step step_; // chunk i belongs to running request i; empty between steps
    std::vector<int32_t> taken_tokens_;
    ggml_paged_scheduler_stats stats_{};
};

} // namespace ggml_paged
