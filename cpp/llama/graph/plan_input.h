#pragma once

#include "cpp/llama/memory/cell_tables.h"
#include "ggml_paged/attention.h"

#include <llama-graph.h>

#include <memory>
#include <vector>

namespace ggml_paged {

int32_t threads_for(const llama_cparams & cparams, const llama_ubatch & ubatch);

// The graph input that plans each micro-batch. It serves all the layers that have the same cache, shape and device.
class PlanInput : public llm_graph_input_i {
public:
    PlanInput(const llm_graph_context & graph, const CellTables & tables, const ggml_paged_plan_params & params);

    ggml_paged_plan * plan() const { return plan_.get(); }

    // Null on the CPU. ggml's scheduler copies it to the card before each micro-batch.
    ggml_tensor * cuda_tables() const { return cuda_tables_; }

    bool serves(const CellTables & tables, const ggml_paged_plan_params & other) const;

    bool can_reuse(const llm_graph_params & graph) override;
    void set_input(const llama_ubatch * ubatch) override;

private:
    void plan_batch(const llama_ubatch & ubatch);
    void rank_images(const llama_ubatch & ubatch, int32_t index, size_t first_run);
    int64_t tables_length() const;

    const CellTables & tables_;
    ggml_paged_plan_params params_;
    std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)> plan_{nullptr, ggml_paged_plan_free};
    ggml_tensor * cuda_tables_ = nullptr;
    bool planned_ahead_ = false; // on a card the batch decides the graph, so it is planned before set_input

    std::vector<int32_t> run_counts_;
    std::vector<ggml_paged_run> runs_;
    std::vector<int32_t> query_sequences_;
    std::vector<int32_t> query_positions_;
};

} // namespace ggml_paged
