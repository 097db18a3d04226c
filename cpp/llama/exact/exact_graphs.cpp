#include "cpp/llama/exact/exact_graphs.h"

#include "cpp/common/error.h"
#include "cpp/matmul/invariance.h"

#include <llama-cparams.h>
#include <llama-graph.h>

#include <algorithm>
#include <set>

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

// Keeps llama.cpp from reusing a graph once a setting has changed.
class RebuildOnChange : public llm_graph_input_i {
public:
    explicit RebuildOnChange(const bool & setting) : setting_(setting), built_with_(setting) {}

    bool can_reuse(const llm_graph_params & /*graph*/) override { return setting_ == built_with_; }
    void set_input(const llama_ubatch * /*ubatch*/) override {}

private:
    const bool & setting_;
    bool built_with_;
};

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
        // For floats, MatmulStrategy::our_kernel is the faster in decode.
        if (uses_our_matmul_ && is_matmul(node) && ggml_is_quantized(node.src[0]->type) && matmul_.take(node)) {
            ours_.try_emplace(kind_of(node), Sample{node, *node.src[0], *node.src[1]});
        } else if (is_matmul(node)) {
            set_strategy(strategy_for(node, strategies_), node, scratch_);
        }
    }
    graph.res->add_input(std::make_unique<RebuildOnChange>(uses_our_matmul_));
}

ExactGraphs::Kind ExactGraphs::kind_of(const ggml_tensor & node) {
    const ggml_tensor & weights = *node.src[0];
    return {weights.type,  node.op,       ggml_backend_buffer_get_type(buffer_of(weights)),
            weights.ne[0], weights.ne[1], node.src[1]->type};
}

// Returns the fastest strategy that a trial shows to be batch-invariant, and adds it to `known`. A matrix whose data
// does not exist yet cannot be tried, and takes the last strategy, which needs no trial.
MatmulStrategy ExactGraphs::strategy_for(const ggml_tensor & node, Strategies & known) const {
    const ggml_tensor & weights = *node.src[0];
    if (buffer_of(weights) == nullptr || weights.data == nullptr) {
        return strategies_for(node).back();
    }
    if (const auto found = known.find(kind_of(node)); found != known.end()) {
        return found->second;
    }
    for (const MatmulStrategy strategy : strategies_for(node)) {
        if (is_invariant(node, strategy, threads_)) {
            return known[kind_of(node)] = strategy;
        }
    }
    refuse_exact_mode(std::string("the matmul of ") + weights.name + ", in " + ggml_type_name(weights.type) +
                      ", depends on the batch: is this ggml built with our hooks?");
}

// Returns the strategies of all kinds, those that our kernels compute included.
ExactGraphs::Strategies ExactGraphs::strategies_for_all() const {
    Strategies all = strategies_;
    for (const auto & [kind, kept] : ours_) {
        Sample sample = kept;
        sample.node.src[0] = &sample.weights;
        sample.node.src[1] = &sample.x;
        strategy_for(sample.node, all);
    }
    return all;
}

void ExactGraphs::give_up_our_matmul() {
    strategies_ = strategies_for_all();
    ours_.clear();
    uses_our_matmul_ = false;
}

std::string ExactGraphs::describe() const {
    return describe(strategies_, ours_, matmul_.kernel_name());
}

std::string ExactGraphs::describe_without_our_matmul() const {
    return describe(strategies_for_all(), {}, "");
}

std::string ExactGraphs::describe(const Strategies & strategies, const std::map<Kind, Sample> & ours,
                                  const char * kernel) {
    const auto weights_of = [](const Kind & kind) {
        return ggml_type_name(std::get<0>(kind)) +
               std::string(std::get<1>(kind) == GGML_OP_MUL_MAT_ID ? " experts " : " ");
    };
    std::set<std::string> entries;
    for (const auto & [kind, strategy] : strategies) {
        entries.insert(weights_of(kind) + name_of(strategy));
    }
    for (const auto & [kind, sample] : ours) {
        entries.insert(weights_of(kind) + "on the " + kernel + " matmul");
    }
    std::string text;
    for (const std::string & entry : entries) {
        text += (text.empty() ? "" : ", ") + entry;
    }
    return text;
}

} // namespace ggml_paged
