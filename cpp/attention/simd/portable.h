// The vector operations that the kernel is written in, for any processor. Each instruction set has a header like this
// one. A Vec also takes +, -, * and /. No address need be aligned.
#pragma once

#include <cstdint>

namespace ggml_paged::portable {

using Vec = float __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));
constexpr int lanes = 4;

inline Bits bits_of(Vec x) { return reinterpret_cast<Bits>(x); }
inline Vec from_bits(Bits x) { return reinterpret_cast<Vec>(x); }

inline Vec splat(float x) { return Vec{x, x, x, x}; }

inline Vec load(const float * from) {
    Vec x;
    __builtin_memcpy(&x, from, sizeof(x));
    return x;
}

// From half precision. A subnormal goes through an integer, because many processors are slow to multiply one.
inline Vec load(const uint16_t * from) {
    using Halves = uint16_t __attribute__((vector_size(8)));
    using Ints = int32_t __attribute__((vector_size(16)));
    Halves halves;
    __builtin_memcpy(&halves, from, sizeof(halves));
    const Ints wide = __builtin_convertvector(halves, Ints);
    const Ints magnitude = wide & 0x7fff;
    const Ints rebiased = (magnitude << 13) + ((127 - 15) << 23);
    const Ints normal = rebiased | ((magnitude >= 0x7c00) & 0x7f800000);
    const auto subnormal = reinterpret_cast<Ints>(__builtin_convertvector(magnitude, Vec) * 0x1p-24F);
    const auto sign = reinterpret_cast<Bits>(wide & 0x8000) << 16;
    return from_bits(reinterpret_cast<Bits>(magnitude < 0x0400 ? subnormal : normal) | sign);
}

inline void store(float * to, Vec x) { __builtin_memcpy(to, &x, sizeof(x)); }

// a * b + c
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

inline bool any_greater(Vec a, Vec b) {
    const auto greater = a > b;
    return (greater[0] | greater[1] | greater[2] | greater[3]) != 0;
}

// a < b ? 0 : x
inline Vec zero_where_less(Vec x, Vec a, Vec b) { return a < b ? splat(0) : x; }

// The float whose exponent field holds the lowest bits of `x`.
inline Vec low_bits_to_exponent(Vec x) { return from_bits(bits_of(x) << 23); }

// Sums the lanes of each vector. Writes the sums of a and b at `ab`, and those of c and d at `cd`.
inline void store_sums(Vec a, Vec b, Vec c, Vec d, float * ab, float * cd) {
    const auto sum = [](Vec x) { return (x[0] + x[2]) + (x[1] + x[3]); };
    ab[0] = sum(a);
    ab[1] = sum(b);
    cd[0] = sum(c);
    cd[1] = sum(d);
}

} // namespace ggml_paged::portable
