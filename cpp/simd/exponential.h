// The exponential function on vectors, and the activation that is made of it.
#pragma once

#include "cpp/simd/vector.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Returns 2^x for x <= 0, with a relative error of about 2e-7. Results below 2^-100 are exactly 0, which keeps
// subnormals out of the sums.
inline Vec exp2(Vec x) {
    // Adding 1.5 * 2^23 rounds x to an integer in the lowest bits, and the 127 makes that an exponent field.
    const Vec rounder = splat(0x1.8p23F + 127);
    const Vec shifted = x + rounder;
    const Vec fraction = x - (shifted - rounder);
    // The polynomial is a minimax fit of 2^f on [-1/2, 1/2] that is exact at 0.
    Vec power = splat(0.00132647273F);
    power = fma(power, fraction, splat(0.00967151299F));
    power = fma(power, fraction, splat(0.0555073358F));
    power = fma(power, fraction, splat(0.240222424F));
    power = fma(power, fraction, splat(0.693147004F));
    power = fma(power, fraction, splat(1));
    return zero_where_less(power * low_bits_to_exponent(shifted), x, splat(-100));
}

// Returns x / (1 + e^-x).
inline Vec silu(Vec x) {
    const Vec decay = exp2(magnitude(x) * splat(-log2_e));
    return x * select_less(x, splat(0), decay, splat(1)) / (splat(1) + decay);
}

} // namespace ggml_paged::GGML_PAGED_ISA
