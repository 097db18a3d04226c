#include "cpp/matmul/fusion.h"

#include "cpp/versions/compute_flag.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

namespace ggml_paged {
namespace {

using NodeIterator = ggml_tensor * const *;

// A Fusion looks at the nodes from a tagged matmul to the graph's `end`. If they begin with a run that the kernels can
// compute to the same bits, it returns the matmul's new output, whose `result` is the run's last node.
//
// ggml's allocator may place that result over any tensor that the run has finished with. So an operand that the kernels
// read as they store must be a source of the last node, which the result either replaces exactly or does not overlap.
using Fusion = std::optional<MatmulOutput> (*)(NodeIterator nodes, NodeIterator end);

bool has_float_rows(const ggml_tensor & tensor, int64_t length) {
    return tensor.type == GGML_TYPE_F32 && tensor.nb[0] == sizeof(float) && tensor.ne[0] == length;
}

// MUL_MAT, and then ADD of a bias or a residual.
std::optional<MatmulOutput> matmul_and_add(NodeIterator nodes, NodeIterator end) {
    if (end - nodes < 2 || nodes[0]->op != GGML_OP_MUL_MAT || nodes[1]->op != GGML_OP_ADD) {
        return std::nullopt;
    }
    const ggml_tensor * matmul = nodes[0];
    const ggml_tensor * sum = nodes[1];
    const ggml_tensor * addend = sum->src[sum->src[0] == matmul ? 1 : 0];
    const bool adds_it_once = (sum->src[0] == matmul) != (sum->src[1] == matmul);
    if (!adds_it_once || !ggml_are_same_shape(sum, matmul) || !has_float_rows(*sum, matmul->ne[0]) ||
        !has_float_rows(*addend, matmul->ne[0])) {
        return std::nullopt;
    }
    return MatmulOutput{Epilogue::add, sum, addend};
}

constexpr Fusion fusions[] = {matmul_and_add};

} // namespace

void fuse_matmuls(ggml_cgraph & graph, const MatmulRunner & runner) {
    constexpr int32_t compute_flag = by_version::compute_flag(ggml_tensor_flag{}, by_version::best);
    NodeIterator begin = ggml_graph_nodes(&graph);
    NodeIterator end = begin + ggml_graph_n_nodes(&graph);
    std::unordered_map<const ggml_tensor *, NodeIterator> last_uses(end - begin);
    for (NodeIterator node = begin; node != end; ++node) {
        for (const ggml_tensor * source : (*node)->src) {
            if (source != nullptr && (source->flags & GGML_TENSOR_FLAG_PARAM) != 0) {
                return; // Training will add a backward pass, which may read any node.
            }
            if (source != nullptr && source->op != GGML_OP_NONE) {
                last_uses[source] = node;
            }
        }
    }
    for (NodeIterator first = begin; first != end; ++first) {
        for (const Fusion fusion : fusions) {
            const auto output = runner.has_tagged(**first) ? fusion(first, end) : std::nullopt;
            if (!output || (output->result->flags & compute_flag) == 0) {
                continue;
            }
            // The nodes before the last are never written, so nothing outside the run may see them.
            NodeIterator last = std::find(first, end, output->result);
            if (std::all_of(first, last, [&](const ggml_tensor * node) {
                    return last_uses[node] <= last && (node->flags & GGML_TENSOR_FLAG_OUTPUT) == 0 &&
                           (node->view_src == nullptr || std::find(first, last, node->view_src) != last);
                })) {
                MatmulRunner::set_output(**first, *output);
                std::for_each(first + 1, last + 1, [](ggml_tensor * node) { node->flags &= ~compute_flag; });
                first = last;
                break;
            }
        }
    }
}

} // namespace ggml_paged
