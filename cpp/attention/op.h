#pragma once

#include "cpp/attention/plan.h"

#include <ggml.h>

namespace ggml_paged {

// ggml_paged_attention, but it throws.
ggml_tensor * add_attention_node(ggml_context * ctx, ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, Plan & plan,
                                 const ggml_paged_attention_params & params);

// Throws unless the op can read heads of `dim` elements of this type.
void check_kv_type(ggml_type type, int32_t dim, const char * name);

} // namespace ggml_paged
