// A batch-invariant matmul for weights in f32, f16 or bf16. Each value of the result depends only on its two input
// vectors, and not on the size of the batch, which ggml's matmuls do not promise.
#pragma once

#include "cpp/common/arithmetic.h"
#include "cpp/simd/cache_line.h"
#include "cpp/simd/isa.h"

#include <ggml.h>

#include <algorithm>

namespace ggml_paged {

// Describes result[row][i] = x[row] . weights[i], for each `i` from `first` to before `last`.
struct FloatMatmul {
    const char * weights; // [i][dim]
    size_t weight_stride; // bytes
    ggml_type weight_type;
    int32_t dim;
    int64_t first;
    int64_t last;
    const float * x; // [rows][dim]
    size_t x_stride; // floats
    int64_t rows;
    float * result;       // [rows][i]
    size_t result_stride; // floats
};

using FloatKernel = void (*)(const FloatMatmul & matmul);

std::vector<IsaBuild<FloatKernel>> float_kernel_builds();

// Computes the matmul on the calling thread, with the fastest instruction set. No environment variable changes that.
GGML_PAGED_API void compute_float_matmul(const FloatMatmul & matmul);

inline bool is_float(const ggml_tensor & weights) {
    return weights.type == GGML_TYPE_F32 || weights.type == GGML_TYPE_F16 || weights.type == GGML_TYPE_BF16;
}

// Divides a result's columns among threads. Each thread's share begins at a multiple of a cache line.
inline int64_t first_column_of(const ggml_tensor & result, int64_t thread, int64_t threads) {
    return std::min(result.ne[0], ceil_div<int64_t>(result.ne[0], line_floats) * thread / threads * line_floats);
}

} // namespace ggml_paged
