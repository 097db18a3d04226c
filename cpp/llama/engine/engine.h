#pragma once

#include "cpp/llama/engine/context.h"
#include "cpp/scheduler/scheduler.h"

#include <unordered_map>

namespace ggml_paged {

// Computes the scheduler's steps and samples their tokens. ggml_paged/engine.h describes the operations.
class Engine {
public:
    explicit Engine(const ggml_paged_engine_params & params);

    const Model & model() const { return model_; }
    const Tables & tables() const { return *context_.tables(); }
    const Scheduler & scheduler() const { return scheduler_; }
    ggml_paged_engine_info info() const;

    int64_t submit(const ggml_paged_engine_request & request);
    void abort(int64_t id);
    void step();
    const std::vector<ggml_paged_logits> & kept_logits() const { return kept_logits_; }
    std::optional<ggml_paged_result> take_result();

private:
    // What the scheduler does not know of a request.
    struct Sampling {
        llama_sampler_ptr sampler; // null: greedy
        std::vector<int32_t> forced_tokens;
        int32_t prompt_length = 0;
        bool keep_logits = false;
    };

    void check(const ggml_paged_engine_request & request) const;
    void compute(const Scheduler::Step & step);
    void sample(const Scheduler::Step & step);
    int32_t next_token(const Sampling & sampling, const ggml_paged_chunk & chunk, int32_t row);

    Model model_;
    Context context_;
    Scheduler scheduler_;
    std::unordered_map<int64_t, Sampling> sampling_;

    // Of the latest step.
    std::vector<size_t> order_;
    std::vector<int32_t> first_rows_; // [chunk]
    std::vector<int32_t> sampled_;
    std::vector<ggml_paged_logits> kept_logits_;
};

} // namespace ggml_paged
