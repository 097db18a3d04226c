// Every SIMD kernel includes this header. It brings in the vector operations of one instruction set (portable.h
// documents them), and adds the helpers that are the same for all sets.
//
// A kernel is compiled once for each instruction set, in that set's namespace, GGML_PAGED_ISA. It must use no inline
// function of the standard library: the linker would keep one copy of the function, perhaps with instructions that this
// CPU lacks.
#pragma once

#include "cpp/common/arithmetic.h"
#include "cpp/common/compiler.h"
#include "cpp/simd/cache_line.h"

#include GGML_PAGED_SIMD_HEADER

#include <cstdlib>
#include <cstring>
#include <limits>

namespace ggml_paged::GGML_PAGED_ISA {

constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

inline int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }

// Returns `value` limited to the range from 0 to `high`.
inline int32_t clamped(int32_t value, int32_t high) { return value < 0 ? 0 : smaller(value, high); }

inline Vec magnitude(Vec x) { return max(x, splat(0) - x); }

inline float first_lane(Vec x) {
    float all[lanes];
    store(all, x);
    return all[0];
}

inline float sum_across(Vec x) {
    float sums[4];
    store_sums(x, x, x, x, sums, sums + 2);
    return sums[0];
}

// Sets `count` floats, which must be a multiple of `lanes`.
inline void fill(float * to, size_t count, float value) {
    for (size_t i = 0; i < count; i += lanes) {
        store(to + i, splat(value));
    }
}

} // namespace ggml_paged::GGML_PAGED_ISA
