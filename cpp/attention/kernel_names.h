// The names of the CUDA kernels, which both back ends must recognise.
//
// GGML_PAGED_KERNEL names a single kernel, but a model may have layers on the CPU and on a GPU. The back end that does
// not have the named kernel then uses its fastest kernel.
#pragma once

#include <string_view>

namespace ggml_paged {

constexpr const char * cuda_tensor_kernel = "cuda-tensor";
constexpr const char * cuda_plain_kernel = "cuda-plain";

inline bool is_cuda_kernel(std::string_view name) {
    return name == cuda_tensor_kernel || name == cuda_plain_kernel;
}

} // namespace ggml_paged
