// What every part of the kernel includes.
//
// The kernel is compiled once for each instruction set, in that set's namespace. It uses no inline function of the
// standard library: the linker would keep one copy of it, perhaps with instructions that this processor lacks.
#pragma once

#include "cpp/attention/task.h"
#include "cpp/common/arithmetic.h"

#include GGML_PAGED_SIMD_HEADER

// For loops over an array of vectors, which stays in registers only if they are unrolled.
#define GGML_PAGED_UNROLL _Pragma("GCC unroll 16")

// For inner loops, where counting would otherwise take issue slots from the arithmetic.
#define GGML_PAGED_UNROLL_TWICE _Pragma("GCC unroll 2")

#define GGML_PAGED_INLINE __attribute__((always_inline)) inline

namespace ggml_paged::GGML_PAGED_ISA {

constexpr float minus_infinity = -__builtin_inff();

inline int32_t smaller(int32_t a, int32_t b) {
    return a < b ? a : b;
}

inline int32_t clamped(int32_t value, int32_t high) {
    return value < 0 ? 0 : smaller(value, high);
}

// `count` is a multiple of `lanes`.
inline void fill(float * to, size_t count, float value) {
    for (size_t i = 0; i < count; i += lanes) {
        store(to + i, splat(value));
    }
}

// Carves buffers from scratch memory. Without memory it only measures them.
class Arena {
public:
    explicit Arena(float * memory) : memory_(memory) {}

    float * take(size_t floats) {
        float * buffer = memory_ != nullptr ? memory_ + used_ : nullptr;
        used_ += round_up<size_t>(floats, line_floats);
        return buffer;
    }

    size_t used() const { return used_; }

private:
    float * memory_;
    size_t used_ = 0;
};

} // namespace ggml_paged::GGML_PAGED_ISA
