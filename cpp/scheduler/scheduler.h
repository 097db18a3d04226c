#pragma once

#include "cpp/scheduler/planner.h"

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

namespace ggml_paged {

// Requests from submission to result, for a runtime that computes the steps just as they are planned.
// ggml_paged/scheduler.h describes the operations.
class GGML_PAGED_API Scheduler : Runtime {
public:
    using Step = std::vector<ggml_paged_chunk>;

    Scheduler(std::shared_ptr<Tables> tables, const ggml_paged_scheduler_params & params);
    ~Scheduler() override;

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
    // The KV of a finished request, for others to fork from.
    struct Kept {
        Prefix text;
        int32_t sequence;
        int32_t computed;
    };

    int64_t available_blocks() const override { return tables_->pool().available_blocks(); }
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    int32_t drafts_of(const Request & request) const override;
    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override { release_sequence(request.sequence); }
    bool evict_kept_request() override;

    void consider_parent(const Request & request, Start & start) const;
    void release_sequence(int32_t sequence);
    void add_chunk(const Planner::Grant & grant);
    Request & find(int64_t id);
    void check_commit(const int32_t * sampled, int32_t count) const;
    void advance(Request & request, const ggml_paged_chunk & chunk, const int32_t * sampled, double now);
    void purge_if_private(const Request & request);
    void finish(Request & request);
    void require_step(bool open, const char * action) const;

    std::shared_ptr<Tables> tables_;
    Planner planner_;
    int32_t batch_tokens_;
    bool shares_;

    Planner::Queue finished_; // ranked anew, by when they ended
    std::unordered_map<int64_t, Request *> by_id_;
    std::map<int64_t, Kept> kept_;
    std::vector<int32_t> free_sequences_; // a heap, lowest on top
    int64_t next_id_ = 0;

    Step step_; // empty between steps
    double step_start_ = 0;

    std::vector<int32_t> taken_tokens_;
    ggml_paged_scheduler_stats stats_{};
};

} // namespace ggml_paged
