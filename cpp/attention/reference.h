#pragma once

#include "cpp/attention/sequences.h"

namespace ggml_paged {

constexpr int32_t max_head_dim = 4096;

// The definition of the op: scalar, in double precision, and from positions rather than from the key
// ranges and tasks that the plan derives. Each of the `threads` takes its share of the queries.
void reference_attention(const Shape & shape, const Operands & operands, const Sequences & sequences, int32_t thread,
                         int32_t threads);

} // namespace ggml_paged
