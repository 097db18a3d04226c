#pragma once

#include "cpp/matmul/strategy.h"

#include <map>
#include <string>
#include <tuple>

struct llm_graph_context;

namespace ggml_paged {

// Throws.
[[noreturn]] void refuse_exact_mode(const std::string & reason);

// Keeps a context's graphs from depending on the batch. Besides attention only the matrix products do: ggml's other ops
// go row by row.
class ExactGraphs {
public:
    // Throws if it cannot.
    void hold(const llm_graph_context & graph);

    // The way of each type of weights.
    std::string describe() const;

private:
    MatmulStrategy strategy_for(const ggml_tensor & node, int32_t threads);

    // Weights of one kind take the same kernels.
    using Kind = std::tuple<ggml_type, ggml_op, ggml_backend_buffer_type_t, int64_t, int64_t, ggml_type>;

    std::map<Kind, MatmulStrategy> strategies_;
    FloatBuffer room_;
};

} // namespace ggml_paged
