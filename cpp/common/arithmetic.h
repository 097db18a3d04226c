// Small functions on integers, and a constant.
#pragma once

#include <cstdint>

namespace ggml_paged {

// An exponent is multiplied by this, so that powers of 2 can stand for those of e.
constexpr float log2_e = 1.44269504088896341F;

// These functions are static so that the linker never uses a copy that was compiled for another instruction set.

template <typename T>
static constexpr T ceil_div(T value, T divisor) {
    return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <typename T>
static constexpr T round_up(T value, T multiple) {
    return ceil_div(value, multiple) * multiple;
}

// `bits` must not be 0.
static constexpr int trailing_zeros(uint64_t bits) {
    int count = 0;
    for (int width = 32; width > 0; width /= 2) {
        if ((bits >> count & ((uint64_t{1} << width) - 1)) == 0) {
            count += width;
        }
    }
    return count;
}

} // namespace ggml_paged
