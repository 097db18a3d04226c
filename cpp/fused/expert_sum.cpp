// The weighted sum of the experts' results in one pass, with ggml's bits. llama.cpp multiplies them all by their
// weights, and then adds one expert after another, with a barrier after each.
#include "cpp/common/arithmetic.h"
#include "cpp/fused/node.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int64_t task_values = 256;

void compute_expert_sum(ggml_tensor * node, int thread, int threads, void * op) {
    const FusedKernels & kernels = FusedOp::start(op, thread);
    const ggml_tensor & results = *node->src[0];
    const ggml_tensor & weights = *node->src[1];
    const int64_t parts = ceil_div(node->ne[0], task_values);
    for_share(node->ne[1] * parts, thread, threads, [&](int64_t task) {
        const int64_t token = task / parts;
        const int64_t first = task % parts * task_values;
        kernels.sum({std::min(task_values, node->ne[0] - first),
                     results.ne[1],
                     {floats_at(results, first, 0, token), stride_of(results, 1)},
                     {floats_at(weights, 0, 0, token), stride_of(weights, 1)},
                     floats_at(*node, first, token)});
    });
}

} // namespace

void fuse_expert_sum(GraphEditor & graph, ggml_tensor & node, FusedOp & op) {
    if (node.op != GGML_OP_MUL) {
        return;
    }
    const GraphEditor::Nodes & views = graph.users(&node);
    if (node.view_src != nullptr || node.ne[0] % fused_multiple != 0 || node.ne[1] < 2 || node.ne[3] != 1 ||
        static_cast<int64_t>(views.size()) != node.ne[1] || !has_float_rows(node.src[0]) ||
        !has_float_rows(node.src[1]) || node.src[1]->ne[0] != 1 ||
        !std::equal(node.ne + 1, node.ne + 4, node.src[1]->ne + 1)) {
        return;
    }
    ggml_tensor * sum = nullptr;
    for (size_t expert = 0; expert < views.size(); ++expert) {
        ggml_tensor * view = views[expert];
        ggml_tensor * add = graph.only_user(view);
        const bool is_one_expert = is_op(view, GGML_OP_VIEW) && view->view_offs == expert * node.nb[1] &&
                                   view->ne[0] == node.ne[0] && view->ne[1] == node.ne[2] && view->nb[1] == node.nb[2];
        if (!is_one_expert || !is_op(add, GGML_OP_ADD) || add->view_src != nullptr ||
            (expert > 0 && (add->src[0] != sum || add->src[1] != view))) {
            return;
        }
        sum = expert > 0 ? add : view;
    }
    graph.replace(*sum, {node.src[0], node.src[1]}, compute_expert_sum, op.use());
}

} // namespace ggml_paged
