// The op reads no mask, so it is right only if the model's mask says what the op's plan says. A fork's model may fill
// the cache's mask in a way of its own, which no graph shows. So for an architecture that we do not know, llama.cpp
// still fills the masks, and they are compared with the plans before each micro-batch is computed.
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

    // Call these after the graph's inputs have been set. The second lets another graph's inputs be set for the batch.
    bool agrees() const;
    void restore_rollbacks() const;

    bool can_reuse(const llm_graph_params & graph) override;
    void set_input(const llama_ubatch * /*ubatch*/) override {}

private:
    void save_rollbacks();

    std::set<std::pair<const ggml_tensor *, const PlanInput *>> masks_;
    bool has_alibi_ = false;

    // Setting a graph's inputs uses up a recurrent memory's record of how far each sequence is to be rolled back.
    llama_memory_recurrent * recurrent_;
    std::vector<uint32_t> rollbacks_;
};

} // namespace ggml_paged
