// Exact mode's pass over a finished graph, which makes the graph batch-invariant.
#pragma once

#include "cpp/llama/exact/store_key.h"

struct llm_graph_context;

namespace ggml_paged {

// Throws GGML_PAGED_UNSUPPORTED with this reason.
[[noreturn]] void refuse_exact_mode(const std::string & reason);

// Keeps the results of a context's graphs from depending on the batch. Apart from attention, only matmuls depend on it:
// ggml computes its other ops row by row.
class ExactGraphs {
public:
    explicit ExactGraphs(MatmulDispatch & matmul) : matmul_(matmul) {}

    // Pins the graph to the CPU, and gives each matmul to our kernels, or else a batch-invariant strategy. Throws if
    // either is impossible.
    void make_batch_invariant(const llm_graph_context & graph);

    const ExactMatmuls & matmuls() const { return matmuls_; }

    // Says what computes each type of weights, for the log.
    std::string describe() const;

private:
    // Matmuls of one kind take the same ggml kernels, so one trial serves them all. The fields are the type of the
    // weights, the op, the buffer type, the two dimensions of the weights, and the type of the activations.
    using Kind = std::tuple<ggml_type, ggml_op, ggml_backend_buffer_type_t, int64_t, int64_t, ggml_type>;

    MatmulStrategy strategy_for(const ggml_tensor & node);

    MatmulDispatch & matmul_;
    ExactMatmuls matmuls_;
    std::map<Kind, MatmulStrategy> strategies_; // The strategies that have passed their trials.
    int32_t threads_ = 1;
    FloatBuffer scratch_; // Holds the padded rows of every matmul that needs them.
};

} // namespace ggml_paged
