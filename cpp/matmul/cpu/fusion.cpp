// The graph pass that fuses a matmul with the nodes that follow it. It removes no node and no edge: ggml's allocator
// reuses one graph's placement for the next graph of that size, so tensors must live equally long in every batch.
#include "cpp/matmul/cpu/runner.h"
#include "cpp/matmul/tensors.h"
#include "cpp/versions/compute_flag.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

namespace ggml_paged {
namespace {

using NodeIterator = ggml_tensor * const *;

// A Fusion looks at the nodes from a tagged matmul to the graph's `end`. If they begin with a run that the kernels can
// compute, it returns the matmul's new output, whose `result` is the run's last node.
//
// ggml's allocator may place that result over any tensor that the run has finished with. So an operand that the kernels
// read as they store must be a source of the last node, which the result either replaces exactly or does not overlap.
using Fusion = std::optional<MatmulOutput> (*)(NodeIterator nodes, NodeIterator end);

// MUL_MAT, and then ADD of a bias or a residual.
std::optional<MatmulOutput> matmul_and_add(NodeIterator nodes, NodeIterator end) {
    if (end - nodes < 2 || nodes[0]->op != GGML_OP_MUL_MAT || nodes[1]->op != GGML_OP_ADD) {
        return std::nullopt;
    }
    const ggml_tensor * matmul = nodes[0];
    const ggml_tensor * sum = nodes[1];
    const ggml_tensor * addend = sum->src[sum->src[0] == matmul ? 1 : 0];
    const bool adds_it_once = (sum->src[0] == matmul) != (sum->src[1] == matmul);
    if (!adds_it_once || !ggml_are_same_shape(sum, matmul) || !has_float_rows(sum) || !has_float_rows(addend) ||
        addend->ne[0] != matmul->ne[0]) {
        return std::nullopt;
    }
    return MatmulOutput{Epilogue::add, false, sum, addend};
}

bool is_swiglu(const ggml_tensor & node, const ggml_tensor * gate, const ggml_tensor * up) {
    const bool is_swapped = node.op_params[1] != 0;
    return node.op == GGML_OP_GLU && ggml_get_glu_op(&node) == GGML_GLU_OP_SWIGLU && !is_swapped &&
           node.src[0] == gate && node.src[1] == up && has_float_rows(&node) && node.ne[0] == gate->ne[0];
}

// The gate's matmul, the up projection's, and SwiGLU of the two.
std::optional<MatmulOutput> gate_and_up(NodeIterator nodes, NodeIterator end) {
    if (end - nodes < 3 || !is_swiglu(*nodes[2], nodes[0], nodes[1]) || !is_matmul(*nodes[1])) {
        return std::nullopt;
    }
    const ggml_tensor * gate = nodes[0]->src[0];
    const ggml_tensor * up = nodes[1]->src[0];
    const bool has_same_inputs = nodes[0]->src[1] == nodes[1]->src[1] && nodes[0]->src[2] == nodes[1]->src[2];
    const bool has_same_format = gate->type == up->type && ggml_are_same_shape(gate, up) && gate->nb[1] == up->nb[1] &&
                                 gate->buffer == up->buffer && up->op == GGML_OP_NONE;
    if (!has_same_inputs || !has_same_format || gate == up) {
        return std::nullopt;
    }
    return MatmulOutput{Epilogue::swiglu, false, nodes[2], up};
}

// One matmul for the gate and the up projection, a view of each half of its result, and SwiGLU of the two.
std::optional<MatmulOutput> merged_gate_and_up(NodeIterator nodes, NodeIterator end) {
    if (end - nodes < 4 || !is_swiglu(*nodes[3], nodes[1], nodes[2])) {
        return std::nullopt;
    }
    const ggml_tensor * both = nodes[0];
    const int64_t rows = both->ne[0] / 2;
    const auto is_half = [&](const ggml_tensor * view, size_t half) {
        return view->op == GGML_OP_VIEW && view->src[0] == both && view->view_offs == half * rows * sizeof(float) &&
               2 * view->ne[0] == both->ne[0] && std::equal(view->ne + 1, view->ne + 4, both->ne + 1) &&
               std::equal(view->nb, view->nb + 3, both->nb) && view->ne[3] == 1;
    };
    if (!is_half(nodes[1], 0) || !is_half(nodes[2], 1) || rows % min_weight_rows != 0) {
        return std::nullopt;
    }
    return MatmulOutput{Epilogue::swiglu, false, nodes[3], both->src[0]};
}

constexpr Fusion fusions[] = {matmul_and_add, gate_and_up, merged_gate_and_up};

constexpr int32_t compute_flag = by_version::compute_flag<ggml_tensor_flag>(by_version::best);

struct FusedRun {
    NodeIterator first;
    NodeIterator last;
    MatmulOutput output;
};

} // namespace

// The results of a run's inner nodes, which are all but the last, are never written. So a run is fused only if nothing
// outside it can see them.
void MatmulRunner::fuse(ggml_cgraph & graph, bool keeps_bits) const {
    NodeIterator begin = ggml_graph_nodes(&graph);
    NodeIterator end = begin + ggml_graph_n_nodes(&graph);
    std::vector<FusedRun> runs;
    std::unordered_map<const ggml_tensor *, NodeIterator> last_uses; // This holds the inner nodes alone.
    for (NodeIterator node = begin; node != end; ++node) {
        for (const ggml_tensor * source : (*node)->src) {
            if (source == nullptr) {
                continue;
            }
            if ((source->flags & GGML_TENSOR_FLAG_PARAM) != 0) {
                return; // Training will add a backward pass, which may read any node.
            }
            if (const auto inner = last_uses.find(source); inner != last_uses.end()) {
                inner->second = node;
            }
        }
        for (const Fusion fusion : fusions) {
            const bool may_begin = has_tagged(**node) && (runs.empty() || node > runs.back().last);
            const auto output = may_begin ? fusion(node, end) : std::nullopt;
            // Our SiLU rounds differently from ggml's.
            if (output && !(keeps_bits && output->epilogue == Epilogue::swiglu)) {
                runs.push_back({node, std::find(node, end, output->result), *output});
                std::for_each(node, runs.back().last, [&](const ggml_tensor * inner) { last_uses[inner] = node; });
            }
        }
    }
    for (const FusedRun & run : runs) {
        const auto is_hidden = [&](const ggml_tensor * inner) {
            return last_uses[inner] <= run.last && (inner->flags & GGML_TENSOR_FLAG_OUTPUT) == 0 &&
                   (inner->view_src == nullptr || std::find(run.first, run.last, inner->view_src) != run.last);
        };
        if (((*run.last)->flags & compute_flag) != 0 && std::all_of(run.first, run.last, is_hidden)) {
            set_output(**run.first, run.output);
            std::for_each(run.first + 1, run.last + 1, [](ggml_tensor * node) { node->flags &= ~compute_flag; });
        }
    }
    share_activations(graph);
}

// Lets a matmul use the quantised activations of the one before it, as K does Q's. The two must have the same node for
// their activations: an equal address would prove nothing, because ggml reuses memory.
void MatmulRunner::share_activations(ggml_cgraph & graph) const {
    const ggml_tensor * quantised = nullptr;
    decltype(StripKernel::quantise) form = nullptr;
    for (int i = 0; i < ggml_graph_n_nodes(&graph); ++i) {
        ggml_tensor & node = *ggml_graph_node(&graph, i);
        if (has_tagged(node) && (node.flags & compute_flag) == compute_flag) {
            const StripKernel & kernel = format_for(node)->kernel_for(tokens_per_matrix(node));
            MatmulOutput output = output_of(node);
            output.is_quantised = node.src[1] == quantised && kernel.quantise == form;
            set_output(node, output);
            quantised = node.src[1];
            form = kernel.quantise;
        } else if (quantised != nullptr && node.view_src == memory_of(quantised) && !is_view(node)) {
            quantised = nullptr; // The node may change the activations in place.
        }
    }
}

} // namespace ggml_paged
