// The graph input through which each micro-batch's sequences and positions reach the paged op.
#pragma once

#include "cpp/llama/memory/cell_tables.h"
#include "ggml_paged/attention.h"

#include <llama-graph.h>

#include <memory>
#include <vector>

namespace ggml_paged {

// Returns the number of threads on which llama.cpp will compute this micro-batch.
int32_t threads_for(const llama_cparams & cparams, const llama_ubatch & ubatch);

// Owns an attention plan, and fills it for each micro-batch. All the layers that have the same KV cache, shape and
// device share one PlanInput.
class PlanInput : public llm_graph_input_i {
public:
    // If `output_slices` is 0, each token of a micro-batch is a query. Otherwise the micro-batch is cut into that many
    // equal slices, and the queries are each slice's outputs, padded to the same number.
    PlanInput(const llm_graph_context & graph, PagedContext & paged, const CellTables & tables,
              const ggml_paged_plan_params & params, int32_t output_slices);

    ggml_paged_plan * plan() const { return plan_.get(); }

    // Returns the tensor that carries the plan's tables, or null on the CPU. ggml's scheduler copies the tensor to the
    // GPU before each micro-batch.
    ggml_tensor * cuda_tables() const { return cuda_tables_; }

    // True if a layer with this KV cache and these parameters can share this input.
    bool matches(const CellTables & tables, const ggml_paged_plan_params & other, int32_t output_slices) const;

    int32_t queries() const { return params_.queries; }

    // Writes the plan for one query of the latest batch as a row of a dense mask, with an entry for each cell. Returns
    // false if the query attends to a cell past the end of `row`.
    bool write_mask_row(int32_t query, bool has_alibi, std::vector<float> & row) const;

    bool can_reuse(const llm_graph_params & graph) override;
    void set_input(const llama_ubatch * ubatch) override;

private:
    bool choose_queries(const llama_ubatch & ubatch);
    void plan_batch(const llama_ubatch & ubatch);
    void rank_images(const llama_ubatch & ubatch, int32_t index, size_t first_run);
    int64_t needed_length() const;

    const CellTables & tables_;
    ggml_paged_plan_params params_;
    int32_t output_slices_;
    std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)> plan_{nullptr, ggml_paged_plan_free};
    ggml_tensor * cuda_tables_ = nullptr;

    // True if the next batch has been planned before set_input. On a GPU the size of the batch's tables decides whether
    // the graph can be reused, so the plan is needed early.
    bool planned_ahead_ = false;

    std::vector<int32_t> run_counts_;
    std::vector<ggml_paged_run> runs_;
    std::vector<uint32_t> query_tokens_; // [query]: its index in the micro-batch
    std::vector<int32_t> query_sequences_;
    std::vector<int32_t> query_positions_;
};

} // namespace ggml_paged
