// Checks the tensor-core kernel against the reference on the CPU, before its first use on each GPU.
#pragma once

#include "cuda/arguments.h"

namespace ggml_paged::gpu {

// Returns true if the kernel is right on a small batch with these types and head sizes, and logs a mismatch. Throws if
// the plain kernel is wrong too. The first call for each combination runs the kernel and waits for it. So do not call
// this function while launching a node, because a CUDA graph may be capturing the launch.
bool tensor_kernel_passes_self_check(int32_t device, const KvRows & k, const KvRows & v);

} // namespace ggml_paged::gpu
