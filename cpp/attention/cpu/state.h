// The mergeable softmax state that split-K and cascade attention rest on. A kernel computes a state for a row from some
// of the row's keys, and merging the states of all its keys gives the result.
#pragma once

#include "cpp/attention/operands.h"
#include "cpp/common/arithmetic.h"
#include "cpp/simd/cache_line.h"

namespace ggml_paged {

// A state is an array of floats with its fields at these offsets. The values start on the second cache line.
constexpr int32_t state_max = 0;              // the largest score, or `no_score` if the row saw no key
constexpr int32_t state_sum = 1;              // the sum of 2^(score - max)
constexpr int32_t state_values = line_floats; // [v_dim]: the sum of 2^(score - max) * v

// Rounds a number of floats up to whole cache lines.
static constexpr size_t padded(int32_t floats) {
    return static_cast<size_t>(floats + line_floats - 1) / line_floats * line_floats;
}

static constexpr size_t state_floats(const Shape & shape) {
    return state_values + padded(shape.v_dim);
}

// Merges a query's states and writes its result, for the query heads of one KV head. `states` is
// [splits][head of the group]. The splits are summed in order, whichever threads computed them.
void write_result(const Shape & shape, const Operands & operands, const Query & query, int32_t kv_head,
                  const float * states, int32_t splits);

} // namespace ggml_paged
