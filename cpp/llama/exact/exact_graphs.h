// Exact mode's pass over a finished graph, which makes the graph batch-invariant.
#pragma once

#include "cpp/matmul/dispatch.h"
#include "cpp/matmul/strategy.h"

#include <map>
#include <set>
#include <string>
#include <tuple>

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

    // Lists what computes each type of weights. The text enters the store's keys.
    std::string describe() const;

private:
    // Matmuls of one kind take the same ggml kernels, so one trial serves them all. The fields are the type of the
    // weights, the op, the buffer type, the two dimensions of the weights, and the type of the activations.
    using Kind = std::tuple<ggml_type, ggml_op, ggml_backend_buffer_type_t, int64_t, int64_t, ggml_type>;

    static Kind kind_of(const ggml_tensor & node);
    MatmulStrategy strategy_for(const ggml_tensor & node);

    MatmulDispatch & matmul_;
    std::set<Kind> ours_;                       // The kinds that our kernels compute.
    std::map<Kind, MatmulStrategy> strategies_; // The other kinds.
    int32_t threads_ = 1;
    FloatBuffer scratch_; // Holds the padded rows of every matmul that needs them.
};

} // namespace ggml_paged
