// The RMS norms around a delta net, each in one pass with the scale, the weights or the gate that follow it.
#include "cpp/fused/node.h"

namespace ggml_paged {
namespace {

enum NormSource : uint8_t { norm_input, norm_weights, norm_gate };

struct NormParams {
    float epsilon;
    float factor;
};

float float_param(const ggml_tensor & node, int index) {
    return op_param<float>(node, index * sizeof(float));
}

void compute_norm(ggml_tensor * node, int thread, int threads, void * op) {
    const FusedKernels & kernels = FusedOp::start(op, thread);
    const auto params = params_of<NormParams>(*node);
    const float * weights = node->src[norm_weights] != nullptr ? floats_at(*node->src[norm_weights], 0) : nullptr;
    for_share(ggml_nrows(node), thread, threads, [&](int64_t row) {
        const int64_t token = row / node->ne[1];
        const auto row_of = [&, i2 = token % node->ne[2], i3 = token / node->ne[2]](const ggml_tensor * tensor) {
            return tensor != nullptr ? floats_at(*tensor, 0, row - token * node->ne[1], i2, i3) : nullptr;
        };
        kernels.normalise({node->ne[0], params.epsilon, params.factor, row_of(node->src[norm_input]), weights,
                           row_of(node->src[norm_gate]), row_of(node)});
    });
}

bool is_norm(const ggml_tensor * node) {
    return is_op(node, GGML_OP_RMS_NORM) && has_float_rows(node->src[0]) && node->ne[0] % fused_multiple == 0;
}

// SCALE of RMS_NORM, which is how llama.cpp brings queries and keys to unit length.
void fuse_scaled_norm(GraphEditor & graph, ggml_tensor & node, FusedOp & op) {
    if (node.op == GGML_OP_SCALE && node.view_src == nullptr && float_param(node, 1) == 0 && is_norm(node.src[0])) {
        const NormParams params = {float_param(*node.src[0], 0), float_param(node, 0)};
        graph.replace(node, {node.src[0]->src[0]}, compute_norm, op.use());
        set_params(node, params);
    }
}

// RMS_NORM, MUL by a row of weights, and MUL by SiLU of a gate.
void fuse_gated_norm(GraphEditor & graph, const ggml_tensor * norm, FusedOp & op) {
    const ggml_tensor * weighted = is_norm(norm) ? graph.only_user(norm) : nullptr;
    if (!is_op(weighted, GGML_OP_MUL) || weighted->src[0] != norm || weighted->src[1]->op != GGML_OP_NONE ||
        !has_float_rows(weighted->src[1]) || ggml_nrows(weighted->src[1]) != 1 ||
        weighted->src[1]->ne[0] != norm->ne[0]) {
        return;
    }
    ggml_tensor * gated = graph.only_user(weighted);
    if (is_op(gated, GGML_OP_MUL) && gated->view_src == nullptr && is_silu(gated->src[1]) &&
        has_float_rows(gated->src[1]->src[0]) && ggml_are_same_shape(gated->src[1], norm)) {
        const NormParams params = {float_param(*norm, 0), 1};
        graph.replace(*gated, {norm->src[0], weighted->src[1], gated->src[1]->src[0]}, compute_norm, op.use());
        set_params(*gated, params);
    }
}

} // namespace

void fuse_norms_around(GraphEditor & graph, ggml_tensor & delta_net, FusedOp & op) {
    fuse_scaled_norm(graph, *delta_net.src[0], op);
    fuse_scaled_norm(graph, *delta_net.src[1], op);
    if (const ggml_tensor * result = graph.only_user(&delta_net)) {
        fuse_gated_norm(graph, graph.only_user(result), op);
    }
}

} // namespace ggml_paged
