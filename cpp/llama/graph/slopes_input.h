#pragma once

#include <llama-graph.h>

#include <vector>

namespace ggml_paged {

// The graph input that holds ALiBi's slopes, which stock's kernels work out for themselves.
class SlopesInput : public llm_graph_input_i {
public:
    SlopesInput(ggml_context * ctx, int64_t heads, float max_bias);

    ggml_tensor * tensor() const { return tensor_; }

    bool can_reuse(const llm_graph_params &) override { return true; }
    void set_input(const llama_ubatch *) override;

private:
    std::vector<float> slopes_;
    ggml_tensor * tensor_;
};

} // namespace ggml_paged
