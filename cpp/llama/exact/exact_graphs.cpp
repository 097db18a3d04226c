#include "cpp/llama/exact/exact_graphs.h"

#include "cpp/common/error.h"

#include <llama-cparams.h>
#include <llama-graph.h>

#include <algorithm>

namespace ggml_paged {
namespace {

void require_no_accelerator(ggml_backend_sched_t scheduler) {
    for (int i = 0; i < ggml_backend_sched_get_n_backends(scheduler); ++i) {
        ggml_backend_dev_t device = ggml_backend_get_device(ggml_backend_sched_get_backend(scheduler, i));
        if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_ACCEL) {
            refuse_exact_mode(std::string(ggml_backend_dev_name(device)) +
                              " would round the matmuls of large batches differently: use a build without it");
        }
    }
}

void require_on_the_cpu(const ggml_tensor & tensor) {
    ggml_backend_buffer_t buffer = buffer_of(tensor);
    if (buffer == nullptr || ggml_backend_buffer_is_host(buffer)) {
        return;
    }
    ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer));
    if (device != nullptr && ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU) {
        refuse_exact_mode(std::string("it runs on the CPU alone, but ") + tensor.name + " is on " +
                          ggml_backend_dev_name(device) + ": offload no layers (-ngl 0)");
    }
}

} // namespace

void refuse_exact_mode(const std::string & reason) {
    fail(GGML_PAGED_UNSUPPORTED, "exact mode is refused: ", reason);
}

void ExactGraphs::make_batch_invariant(const llm_graph_context & graph) {
    require_no_accelerator(graph.sched);
    threads_ = std::max(1, graph.cparams.n_threads_batch);
    const bool has_gpu = ggml_backend_sched_get_n_backends(graph.sched) > 1;
    for (int i = 0; i < ggml_graph_n_nodes(graph.gf); ++i) {
        ggml_tensor & node = *ggml_graph_node(graph.gf, i);
        // ggml's scheduler would offload large batches to a GPU even if the weights are on the CPU, so pin every node.
        if (has_gpu) {
            for (const ggml_tensor * source : node.src) {
                require_on_the_cpu(source != nullptr ? *source : node);
            }
            ggml_backend_sched_set_tensor_backend(graph.sched, &node, graph.backend_cpu);
        }
        // Float weights are left to MatmulStrategy::float_kernel, which decodes them faster than MatmulDispatch does.
        if (is_matmul(node) && ggml_is_quantized(node.src[0]->type) && matmul_.take(node)) {
            matmuls_.emplace(node.src[0]->type, node.op, std::nullopt);
        } else if (is_matmul(node)) {
            set_strategy(strategy_for(node), node, scratch_);
        }
    }
}

// Returns the fastest strategy that a trial shows to be batch-invariant. A matrix whose data does not exist yet
// cannot be tried, and takes the last strategy, which needs no trial.
MatmulStrategy ExactGraphs::strategy_for(const ggml_tensor & node) {
    const ggml_tensor & weights = *node.src[0];
    if (buffer_of(weights) == nullptr || weights.data == nullptr) {
        return strategies_for(node).back();
    }
    const Kind kind = {weights.type,  node.op,       ggml_backend_buffer_get_type(buffer_of(weights)),
                       weights.ne[0], weights.ne[1], node.src[1]->type};
    if (const auto found = strategies_.find(kind); found != strategies_.end()) {
        return found->second;
    }
    for (const MatmulStrategy strategy : strategies_for(node)) {
        if (is_invariant(node, strategy, threads_)) {
            matmuls_.emplace(weights.type, node.op, strategy);
            return strategies_[kind] = strategy;
        }
    }
    refuse_exact_mode(std::string("the matmul of ") + weights.name + ", in " + ggml_type_name(weights.type) +
                      ", depends on the batch: is this ggml built with our hooks?");
}

std::string ExactGraphs::describe() const {
    std::set<std::string> entries;
    for (const auto & [type, op, strategy] : matmuls_) {
        entries.insert(ggml_type_name(type) + std::string(op == GGML_OP_MUL_MAT_ID ? " experts on " : " on ") +
                       (strategy ? name_of(*strategy) : "the " + std::string(matmul_.kernel_name()) + " matmul"));
    }
    return join(entries, ", ");
}

} // namespace ggml_paged
