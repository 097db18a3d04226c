// Integer division and rounding, both upwards.
#pragma once

namespace ggml_paged {

// These functions are static so that the linker never uses a copy that was compiled for another instruction set.

template <typename T>
static constexpr T ceil_div(T value, T divisor) {
    return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <typename T>
static constexpr T round_up(T value, T multiple) {
    return ceil_div(value, multiple) * multiple;
}

} // namespace ggml_paged
