// Runs one matmul of a model's weights in a graph of its own, so that its result can be compared with another's.
#pragma once

#include "cpp/common/ggml_cpu.h"
#include "cpp/matmul/tagging.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace ggml_paged {

// Multiplies the first matrix of `weights` by the `tokens` rows of `x`. `op` is MUL_MAT, or MUL_MAT_ID with every token
// routed to expert 0. tag(node) is called before the node is computed.
template <typename Tag>
std::vector<float> trial_matmul(ggml_op op, ggml_tensor weights, float * x, int64_t tokens, int32_t threads,
                                const Tag & tag) {
    weights.op = GGML_OP_NONE; // This copy is cut off from the model's graph.
    weights.buffer = buffer_of(weights);
    std::fill(std::begin(weights.src), std::end(weights.src), nullptr);

    const ggml_context_ptr context(
        ggml_init({4 * ggml_tensor_overhead() + ggml_graph_overhead_custom(4, false), nullptr, true}));
    ggml_context * ctx = context.get();
    std::vector<int32_t> experts(tokens);
    ggml_tensor * node = nullptr;
    if (op == GGML_OP_MUL_MAT) {
        weights.ne[2] = weights.ne[3] = 1;
        node = ggml_mul_mat(ctx, &weights, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, weights.ne[0], tokens));
    } else {
        node = ggml_mul_mat_id(ctx, &weights, ggml_new_tensor_3d(ctx, GGML_TYPE_F32, weights.ne[0], 1, tokens),
                               ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 1, tokens));
        node->src[2]->data = experts.data();
    }
    std::vector<float> result(tokens * weights.ne[1]);
    node->src[1]->data = x;
    node->data = result.data();
    tag(*node);
    ggml_cgraph * graph = ggml_new_graph_custom(ctx, 4, false);
    ggml_build_forward_expand(graph, node);
    GgmlCpu().compute(graph, threads);
    return result;
}

// Returns the RMS of the differences, relative to the RMS of `expected`. A NaN gives 1e9, which JSON can hold.
inline double relative_difference(const float * actual, const float * expected, size_t count) {
    double squares = 0;
    double scale = 0;
    for (size_t i = 0; i < count; ++i) {
        squares += std::pow(actual[i] - expected[i], 2);
        scale += std::pow(expected[i], 2);
    }
    return squares == 0 ? 0 : std::fmin(std::sqrt(squares / scale), 1e9);
}

} // namespace ggml_paged
