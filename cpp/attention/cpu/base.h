// What every part of the kernel includes.
//
// The kernel is compiled once for each instruction set, in that set's namespace. It uses no inline function of the
// standard library: the linker would keep one copy of it, perhaps with instructions that this processor lacks.
#pragma once

#include "cpp/attention/task.h"
#include "cpp/common/arithmetic.h"

#include GGML_PAGED_SIMD_HEADER

// For loops over an array of vectors, which stays in registers only if they are unrolled.
#define GGML_PAGED_UNROLL _Pragma("GCC unroll 32")

// For inner loops, where counting would otherwise take issue slots from the arithmetic.
#define GGML_PAGED_UNROLL_TWICE _Pragma("GCC unroll 2")

#define GGML_PAGED_ROLLED _Pragma("GCC unroll 1")

#define GGML_PAGED_INLINE __attribute__((always_inline)) inline

// For a loop that needs every register to itself.
#define GGML_PAGED_APART __attribute__((noinline))

namespace ggml_paged::GGML_PAGED_ISA {

constexpr float minus_infinity = -__builtin_inff();
constexpr size_t line_bytes = line_floats * sizeof(float);

// The vectors in which a product keeps its sums. The other registers are for operands.
constexpr int tile_sums = registers * 3 / 4;

inline int32_t smaller(int32_t a, int32_t b) {
    return a < b ? a : b;
}

inline int32_t clamped(int32_t value, int32_t high) {
    return value < 0 ? 0 : smaller(value, high);
}

inline Vec magnitude(Vec x) {
    return max(x, splat(0) - x);
}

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

// `count` is a multiple of `lanes`.
inline void fill(float * to, size_t count, float value) {
    for (size_t i = 0; i < count; i += lanes) {
        store(to + i, splat(value));
    }
}

template <int count>
struct Count {
    static constexpr int value = count;
};

// Calls visit(Count<count>()), for a `count` from 1 to `most`.
template <int most, typename Visit>
GGML_PAGED_INLINE void with_count(int32_t count, const Visit & visit) {
    if (count == most) {
        visit(Count<most>());
    } else if constexpr (most > 1) {
        with_count<most - 1>(count, visit);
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

    Vec * take_vectors(size_t count) { return reinterpret_cast<Vec *>(take(count * lanes)); }
    Group * take_groups(size_t count) { return reinterpret_cast<Group *>(take(count * sizeof(Group) / sizeof(float))); }

    size_t used() const { return used_; }

private:
    float * memory_;
    size_t used_ = 0;
};

} // namespace ggml_paged::GGML_PAGED_ISA
