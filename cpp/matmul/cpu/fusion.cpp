// The graph pass that fuses a matmul with the nodes that follow it. It removes no node and no edge: ggml's allocator
// reuses one graph's placement for the next graph of that size, so tensors must live equally long in every batch.
#include "cpp/matmul/cpu/runner.h"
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

struct FusedRun {
    NodeIterator first;
    NodeIterator last;
    MatmulOutput output;
};

} // namespace

// The results of a run's inner nodes, which are all but the last, are never written. So a run is fused only if nothing
// outside it can see them.
void MatmulRunner::fuse(ggml_cgraph & graph) const {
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
            if (const auto output = may_begin ? fusion(node, end) : std::nullopt) {
                runs.push_back({node, std::find(node, end, output->result), *output});
                std::for_each(node, runs.back().last, [&](const ggml_tensor * inner) { last_uses[inner] = node; });
            }
        }
    }
    constexpr int32_t compute_flag = by_version::compute_flag<ggml_tensor_flag>(by_version::best);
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
}

} // namespace ggml_paged
