#pragma once

#include "cuda/arguments.h"

namespace ggml_paged::gpu {

// Whether the tensor-core kernel agrees with the plain one on a small batch of these types and head sizes. The first
// call for each runs both on the card and waits, so it must not come from a launch. A mismatch is logged.
bool tensor_kernel_is_sound(int32_t card, const Rows & k, const Rows & v);

} // namespace ggml_paged::gpu
