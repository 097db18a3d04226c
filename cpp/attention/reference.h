// The reference implementation, which defines the op and which the tests compare the kernels with.
#pragma once

#include "cpp/attention/sequences.h"

namespace ggml_paged {

constexpr int32_t max_head_dim = 4096;

// Computes the op in scalar double precision. It works from positions, and not from the key ranges and tasks that a
// plan derives. Each of the `threads` computes its share of the queries.
void reference_attention(const Shape & shape, const Operands & operands, const Sequences & sequences, int32_t thread,
                         int32_t threads);

} // namespace ggml_paged
