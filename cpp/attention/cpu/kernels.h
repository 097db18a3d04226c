#pragma once

#include "cpp/attention/task.h"

#include <string_view>
#include <vector>

namespace ggml_paged {

// Those that this processor can run, fastest first.
GGML_PAGED_API const std::vector<Kernel> & available_kernels();

// GGML_PAGED_KERNEL names one kernel, and a model may have layers on both sides. The other side then takes its fastest.
constexpr const char * cuda_tensor_kernel = "cuda-tensor";
constexpr const char * cuda_plain_kernel = "cuda-plain";

inline bool is_cuda_kernel(std::string_view name) {
    return name == cuda_tensor_kernel || name == cuda_plain_kernel;
}

// For null, the one that GGML_PAGED_KERNEL names, or else the fastest for this shape.
const Kernel & choose_kernel(const char * name, const Shape & shape);

} // namespace ggml_paged
