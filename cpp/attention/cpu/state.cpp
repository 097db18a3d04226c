#include "cpp/attention/cpu/state.h"

#include <algorithm>
#include <cmath>

namespace ggml_paged {
namespace {

void merge_row(const float * state, int32_t splits, size_t split_floats, float sink, int32_t dim, float * out) {
    float max = std::max(sink, no_score);
    for (int32_t split = 0; split < splits; ++split) {
        max = std::max(max, state[split * split_floats + state_max]);
    }
    float sum = std::exp2(sink - max);
    for (int32_t split = 0; split < splits; ++split) {
        const float * from = state + split * split_floats;
        sum += from[state_sum] * std::exp2(from[state_max] - max);
    }

    std::fill(out, out + dim, 0.0F);
    if (sum == 0) {
        return;
    }
    for (int32_t split = 0; split < splits; ++split) {
        const float * from = state + split * split_floats;
        const float weight = std::exp2(from[state_max] - max) / sum;
        for (int32_t d = 0; d < dim; ++d) {
            out[d] += weight * from[state_values + d];
        }
    }
}

} // namespace

void write_result(const Shape & shape, const Operands & operands, const Query & query, int32_t kv_head,
                  const float * states, int32_t splits) {
    for (int32_t head = kv_head * shape.group; head < (kv_head + 1) * shape.group; ++head) {
        float * out = operands.result + (static_cast<size_t>(query.row) * shape.heads + head) * shape.v_dim;
        const float sink = operands.sinks != nullptr ? operands.sinks[head] * log2_e : -INFINITY;
        merge_row(states, splits, state_floats(shape) * shape.group, sink, shape.v_dim, out);
        states += state_floats(shape);
    }
}

} // namespace ggml_paged
