// Helpers for running the kernel of float_matmul.h on ggml's tensors.
#pragma once

#include "cpp/common/arithmetic.h"
#include "cpp/matmul/float_matmul.h"
#include "cpp/simd/cache_line.h"

#include <ggml.h>

#include <algorithm>

namespace ggml_paged {

inline bool is_float(const ggml_tensor & weights) {
    return weights.type == GGML_TYPE_F32 || weights.type == GGML_TYPE_F16 || weights.type == GGML_TYPE_BF16;
}

inline FloatMatmul::Type float_type_of(const ggml_tensor & weights) {
    switch (weights.type) {
        case GGML_TYPE_F16: return FloatMatmul::Type::f16;
        case GGML_TYPE_BF16: return FloatMatmul::Type::bf16;
        default: return FloatMatmul::Type::f32;
    }
}

// Divides a result's columns among threads. Each thread's share begins at a multiple of a cache line.
inline int64_t first_column_of(const ggml_tensor & result, int64_t thread, int64_t threads) {
    return std::min(result.ne[0], ceil_div<int64_t>(result.ne[0], line_floats) * thread / threads * line_floats);
}

} // namespace ggml_paged
