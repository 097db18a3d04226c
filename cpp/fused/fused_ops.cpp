#include "cpp/fused/fused_ops.h"

#include "cpp/matmul/dispatch.h"

namespace ggml_paged {

GGML_PAGED_DISPATCH(GGML_PAGED_INT8_ISAS, FusedKernels, fused_kernels)

namespace {

const FusedKernels * kernels_named(std::string_view name) {
    for (const auto & [isa, kernels] : fused_kernels_builds()) {
        if (name == name_of(isa)) {
            return kernels;
        }
    }
    return nullptr;
}

// Most graphs have nothing to fuse, and are spared the editor's tables. Training adds a backward pass, which knows no
// custom op.
bool may_fuse(ggml_cgraph & graph) {
    bool has_candidate = false;
    for (int i = 0; i < ggml_graph_n_nodes(&graph); ++i) {
        const ggml_tensor & node = *ggml_graph_node(&graph, i);
        has_candidate = has_candidate || node.op == GGML_OP_SSM_CONV || node.op == GGML_OP_SSM_SCAN ||
                        node.op == GGML_OP_MUL_MAT_ID || is_delta_net(node);
        for (const ggml_tensor * source : node.src) {
            if (source != nullptr && (source->flags & GGML_TENSOR_FLAG_PARAM) != 0) {
                return false;
            }
        }
    }
    return has_candidate;
}

} // namespace

FusedOps::FusedOps(std::string_view isa) : FusedOps(kernels_named(isa)) {}

FusedOps::FusedOps(const FusedKernels * kernels)
    : delta_net{kernels, &journal}, scan{kernels, &journal}, norm{kernels}, convolution{kernels, &journal},
      expert_sum{kernels} {}

void FusedOps::rewrite(ggml_cgraph & graph) {
    journal.start_graph();
    if (delta_net.kernels == nullptr || !may_fuse(graph)) {
        return;
    }
    GraphEditor editor(graph);
    for (ggml_tensor * node : editor.nodes()) {
        fuse_convolution(editor, *node, convolution);
        fuse_expert_sum(editor, *node, expert_sum);
        if (is_delta_net(*node) && agrees_with_ggml(*node) && fuse_delta_net(editor, *node, delta_net)) {
            fuse_norms_around(editor, *node, norm);
        }
        if (is_scan(*node) && agrees_with_ggml(*node)) {
            fuse_scan(editor, *node, scan);
        }
    }
}

bool FusedOps::agrees_with_ggml(const ggml_tensor & node) {
    const std::tuple kind(node.op, node.src[3]->ne[0] > 1, node.op_params[0]);
    if (agrees_.count(kind) == 0) {
        agrees_[kind] = is_scan(node) ? scan_agrees_with_ggml(node, *scan.kernels)
                                      : delta_net_agrees_with_ggml(node, *delta_net.kernels);
    }
    return agrees_[kind];
}

std::string FusedOps::describe() const {
    std::vector<const char *> names;
    for (const auto & [op, name] : {std::pair(&delta_net, "delta net"), std::pair(&scan, "scan"),
                                    std::pair(&convolution, "convolution"), std::pair(&expert_sum, "sum of experts")}) {
        if (op->is_used) {
            names.push_back(name);
        }
    }
    return names.empty() ? "" : "; fused " + join(names, ", ");
}

} // namespace ggml_paged
