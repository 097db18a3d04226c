#pragma once

#include "cpp/attention/layout.h"

namespace ggml_paged {

constexpr int32_t max_head_dim = 4096;

// The definition of the op, for one query: scalar, in double precision, and from positions rather than from the key
// ranges and tasks that the plan derives. `scratch` holds max_head_dim floats.
void reference_attention(const Shape & shape, const Operands & operands, const Query & query, Layout::Runs runs,
                         float * scratch);

} // namespace ggml_paged
