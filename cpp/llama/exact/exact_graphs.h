// Exact mode's pass over a finished graph, which makes the graph batch-invariant.
#pragma once

#include "cpp/matmul/dispatch.h"
#include "cpp/matmul/strategy.h"

#include <map>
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

    // Returns what describe() would after give_up_our_matmul(). It takes a trial for each kind of matmul.
    std::string describe_without_our_matmul() const;

    // From the next batch on, every matmul takes a strategy, as under GGML_PAGED_MATMUL=stock.
    void give_up_our_matmul();

private:
    // Matmuls of one kind take the same ggml kernels, so one trial serves them all. The fields are the type of the
    // weights, the op, the buffer type, the two dimensions of the weights, and the type of the activations.
    using Kind = std::tuple<ggml_type, ggml_op, ggml_backend_buffer_type_t, int64_t, int64_t, ggml_type>;
    using Strategies = std::map<Kind, MatmulStrategy>;

    // A copy of a node and its operands' descriptions, which outlives their graph.
    struct Sample {
        ggml_tensor node;
        ggml_tensor weights;
        ggml_tensor x;
    };

    static Kind kind_of(const ggml_tensor & node);
    static std::string describe(const Strategies & strategies, const std::map<Kind, Sample> & ours,
                                const char * kernel);
    MatmulStrategy strategy_for(const ggml_tensor & node, Strategies & known) const;
    Strategies strategies_for_all() const;

    MatmulDispatch & matmul_;
    bool uses_our_matmul_ = true;
    std::map<Kind, Sample> ours_; // The kinds that our kernels compute.
    Strategies strategies_;       // The other kinds.
    int32_t threads_ = 1;
    FloatBuffer scratch_; // Holds the padded rows of every matmul that needs them.
};

} // namespace ggml_paged
