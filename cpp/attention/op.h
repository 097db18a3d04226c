// Checks the op's tensors and parameters before a back end gets them.
#pragma once

#include "cpp/attention/backend.h"

namespace ggml_paged {

// Returns the node for these tensors and parameters. Throws unless they fit the shape.
Node checked_node(ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, const Shape & shape,
                  const ggml_paged_attention_params & params);

// Throws unless the op can read heads of `dim` elements of this type.
void check_kv_type(ggml_type type, int32_t dim, const char * name);

} // namespace ggml_paged
