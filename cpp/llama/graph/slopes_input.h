// The graph input that holds ALiBi's slope for each head. Stock's kernels compute the slopes themselves, but the paged
// op takes them as a tensor.
#pragma once

#include <llama-graph.h>

#include <vector>

namespace ggml_paged {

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
