#pragma once

namespace ggml_paged {

// Static, so that a copy compiled for one instruction set never stands in for another's.

template <typename T>
static constexpr T ceil_div(T value, T divisor) {
    return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <typename T>
static constexpr T round_up(T value, T multiple) {
    return ceil_div(value, multiple) * multiple;
}

} // namespace ggml_paged
