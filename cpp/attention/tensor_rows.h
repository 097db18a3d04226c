// Describes a ggml tensor of K or V in the form that the CPU kernels read.
#pragma once

#include "cpp/attention/operands.h"

#include <ggml.h>

namespace ggml_paged {

// Returns the function that converts the type to f32, or null if ggml has none.
GGML_PAGED_API ggml_to_float_t converter_of(ggml_type type);

Rows rows_of(const ggml_tensor & tensor);

} // namespace ggml_paged
