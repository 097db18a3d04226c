// The graph input that holds ALiBi's slope for each head. Stock's kernels compute the slopes themselves, but the paged
// op takes them as a tensor.
#pragma once

#include <llama-graph.h>

#include <cmath>
#include <vector>

namespace ggml_paged {

class SlopesInput : public llm_graph_input_i {
public:
    // The slopes of the first n heads are a geometric series, where n is the largest power of two up to `heads`. Any
    // further heads take the half steps between the terms of that series.
    SlopesInput(ggml_context * ctx, int64_t heads, float max_bias)
        : tensor_(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, heads)) {
        ggml_set_input(ggml_set_name(tensor_, "paged_slopes"));
        const double in_series = std::exp2(std::floor(std::log2(static_cast<double>(heads))));
        for (int32_t head = 0; head < heads; ++head) {
            const double step = head < in_series ? head + 1 : head - in_series + 0.5;
            slopes_.push_back(static_cast<float>(std::exp2(-max_bias * step / in_series)));
        }
    }

    ggml_tensor * tensor() const { return tensor_; }

    bool can_reuse(const llm_graph_params &) override { return true; }

    // The tensor has no buffer if every layer on the GPU fell back to stock attention.
    void set_input(const llama_ubatch *) override {
        if (tensor_->buffer != nullptr) {
            ggml_backend_tensor_set(tensor_, slopes_.data(), 0, ggml_nbytes(tensor_));
        }
    }

private:
    std::vector<float> slopes_;
    ggml_tensor * tensor_;
};

} // namespace ggml_paged
