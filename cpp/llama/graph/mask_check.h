// The op reads no mask: its plan says which keys each query attends to. A fork's model may fill the mask differently,
// and the graph would not show that. So for an architecture that we do not know, llama.cpp still fills the masks, and
// they are compared with the plans before each micro-batch is computed.
#pragma once

#include "cpp/llama/graph/plan_input.h"

#include <set>
#include <utility>
#include <vector>

class llama_memory_recurrent;

namespace ggml_paged {

// Lists a graph's masks, each with the plan that stands in for it.
class MaskCheck : public llm_graph_input_i {
public:
    explicit MaskCheck(const llama_context & context);

    void add(const llm_graph_context & graph, ggml_tensor * mask, const PlanInput & plan);

    // True if every mask matches its plan. The graph's inputs must have been set.
    bool agrees() const;

    // Undoes what setting the inputs did to a recurrent memory, so that a rebuilt graph can take the same batch.
    void restore_rollbacks() const;

    bool can_reuse(const llm_graph_params & graph) override;
    void set_input(const llama_ubatch * /*ubatch*/) override {}

private:
    void save_rollbacks();

    std::set<std::pair<const ggml_tensor *, const PlanInput *>> masks_;
    bool has_alibi_ = false;

    // A recurrent memory records how far to roll each sequence back, and setting a graph's inputs clears that record.
    llama_memory_recurrent * recurrent_;
    std::vector<uint32_t> rollbacks_;
};

} // namespace ggml_paged
