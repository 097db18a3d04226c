// The generation engine behind ggml_paged/engine.h, which describes the operations.
#pragma once

#include "cpp/engine/answer.h"
#include "cpp/scheduler/scheduler.h"

#include <unordered_map>

namespace ggml_paged {

// Asks the scheduler for a step, computes the step on a llama.cpp context, and samples each request's tokens.
class Engine {
public:
    explicit Engine(const ggml_paged_engine_params & params);

    Model & model() { return model_; }
    Context & context() { return context_; }
    const Context & context() const { return context_; }
    const Tables & tables() const { return *context_.tables(); }
    const Scheduler & scheduler() const { return scheduler_; }
    ggml_paged_engine_info info() const;
    int32_t max_length() const;
    int32_t max_embedding_length() const;

    void load_projector(const char * path);
    int64_t submit(ggml_paged_engine_request request);
    void abort(int64_t id);
    void step();
    void run(double seconds);
    void save() { Coordinator(*context_.tables()).save(); }

    const std::vector<int64_t> & failed() const { return failed_; }
    const std::vector<ggml_paged_logits> & kept_logits() const { return kept_logits_; }
    std::optional<ggml_paged_token> take_token();
    std::optional<ggml_paged_result> take_result();
    const ggml_paged_answer & taken_answer() const;

private:
    void check(const ggml_paged_engine_request & request) const;
    std::optional<Drafter> drafter_for(const ggml_paged_engine_request & request, AnswerGrammar grammar,
                                       std::optional<std::string> scope) const;
    void compute(const Scheduler::Step & step);
    void compute_images(const ggml_paged_chunk & chunk);
    int32_t needed_logits(const ggml_paged_chunk & chunk) const;
    void compute_batch(const Scheduler::Step & step, size_t first, size_t last);
    void pool(const ggml_paged_chunk & chunk, const float * const * embeddings);
    void sample(const ggml_paged_chunk & chunk, const float * const * logits);

    Model model_;
    Context context_;
    std::optional<Projector> projector_;
    Scheduler scheduler_;
    bool paces_all_; // True if the target for the time between tokens also holds for requests that do not stream.
    bool shares_;    // False if the prefix cache is off. No request then learns drafts from another either.
    std::unordered_map<int64_t, Generation> generations_;
    std::deque<TokenReport> reports_;
    TokenReport taken_report_{};
    std::optional<Answer> taken_answer_;

    // The remaining members describe the latest step.
    std::vector<Adapter> batch_adapters_;         // [chunk]: the adapter that is set for the chunk's whole batch
    std::vector<size_t> order_;                   // the chunks' indices, sorted by batch and by sequence
    std::vector<size_t> first_logits_;            // [chunk]: the index in `logits_` of the chunk's first token
    std::vector<const float *> logits_;           // [token]: its logits or its embedding, or null
    std::deque<std::vector<float>> saved_logits_; // Copies of the logits that a later batch would overwrite.
    std::vector<int32_t> sampled_;
    std::vector<int64_t> failed_;
    std::vector<ggml_paged_logits> kept_logits_;
    std::vector<llama_token_data> candidates_;
    bool streamed_ = false;
};

} // namespace ggml_paged
