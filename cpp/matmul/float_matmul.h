// A batch-invariant matmul for weights in f32, f16 or bf16. Each value of the result depends only on its two input
// vectors, and not on the size of the batch, which ggml's matmuls do not promise.
#pragma once

#include "cpp/simd/isa.h"

namespace ggml_paged {

// Describes result[row][i] = x[row] . weights[i], for each `i` from `first` to before `last`.
struct FloatMatmul {
    enum class Type : uint8_t { f32, f16, bf16 };

    const char * weights; // [i][dim]
    size_t weight_stride; // bytes
    Type weight_type;
    int32_t dim;
    int64_t first;
    int64_t last;
    const float * x; // [rows][dim]
    size_t x_stride; // floats
    int64_t rows;
    float * result;       // [rows][i]
    size_t result_stride; // floats
};

using MatmulKernel = void (*)(const FloatMatmul & matmul);

// Computes the matmul on the calling thread. `isa` must be among supported_isas().
GGML_PAGED_API void compute_float_matmul(Isa isa, const FloatMatmul & matmul);

} // namespace ggml_paged
