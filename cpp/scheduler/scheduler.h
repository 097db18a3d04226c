// The scheduler of the C API and the engine, which follows each request from its submission to its result.
#pragma once

#include "cpp/common/export.h"
#include "cpp/scheduler/planner.h"
#include "cpp/scheduler/sequences.h"

#include <memory>
#include <optional>
#include <vector>

namespace ggml_paged {

// The Planner decides each step. The scheduler turns that plan into chunks, which its caller must compute exactly as
// planned, and applies the sampled tokens. ggml_paged/scheduler.h describes the operations.
class GGML_PAGED_CLASS_API Scheduler {
public:
    using Step = std::vector<ggml_paged_chunk>;

    // The settings of a request that only the engine has. Request describes them.
    struct Extras {
        bool has_token_budget;
        int32_t max_reuse;
        std::optional<Drafter> drafter;
        bool can_split;
        const Prefix * images; // If not null, this says where the prompt's inputs end.
    };

    Scheduler(std::shared_ptr<Tables> tables, const ggml_paged_scheduler_params & params);
    Scheduler(const Scheduler &) = delete;
    Scheduler & operator=(const Scheduler &) = delete;
    ~Scheduler();

    TokenBudget & budget() { return planner_.budget(); }
    void enable_drafters(DraftSupport support) { planner_.enable_drafters(std::move(support)); }

    int64_t submit(const ggml_paged_request & given, Extras extras = {true, INT32_MAX, std::nullopt, true, nullptr});
    void abort(int64_t id);
    void set_draft(int64_t id, const int32_t * tokens, int32_t count);
    void stop_after(int64_t id, int32_t generated);

    const Step & next_step();
    const Step & step() const { return step_; }
    void commit(const int32_t * sampled, int32_t count);
    void cancel_step();

    // Returns the request, or null if it has finished or does not exist.
    const Request * unfinished(int64_t id) const;

    bool is_idle() const { return planner_.waiting().empty() && planner_.running().empty(); }
    bool waits_for_memory() const { return planner_.waits_for_memory(); }
    bool has_result() const { return !finished_.empty(); }
    std::optional<ggml_paged_result> take_result();
    ggml_paged_scheduler_stats stats() const;

private:
    void add_chunk(const Planner::Grant & grant);
    Request & find(int64_t id);
    void check_commit(const int32_t * sampled, int32_t count) const;
    void advance(Request & request, const ggml_paged_chunk & chunk, const int32_t * sampled, double now);
    void record_latency(Request & request, double now);
    int32_t accept_tokens(Request & request, int32_t drafts, const int32_t * sampled);
    void finish(Request & request);
    void require_step(bool open, const char * action) const;

    std::shared_ptr<Tables> tables_;
    RequestsById by_id_; // waiting, running and finished
    KvManager kv_;
    RequestSequences sequences_;
    Planner planner_;
    int32_t batch_tokens_;

    Planner::Queue finished_; // in the order in which the requests ended
    int64_t next_id_ = 0;

    Step step_; // empty between steps
    double step_start_ = 0;

    std::vector<int32_t> taken_tokens_; // The result that was taken last points into these tokens.
    ggml_paged_scheduler_stats stats_{};
};

} // namespace ggml_paged
