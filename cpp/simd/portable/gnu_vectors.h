// The loads and the operations on single lanes of portable.h, in the vector types of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>

namespace ggml_paged::portable {

using Vec = float __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Bits bits_of(Vec x) { return reinterpret_cast<Bits>(x); }
inline Vec from_bits(Bits x) { return reinterpret_cast<Vec>(x); }

inline Vec splat(float x) { return Vec{x, x, x, x}; }

inline Vec load(const float * from) {
    Vec x;
    std::memcpy(&x, from, sizeof(x));
    return x;
}

// Loads four 16-bit patterns, each into the low half of a lane.
inline Ints load_halves(const char * from) {
    using Halves = uint16_t __attribute__((vector_size(8)));
    Halves halves;
    std::memcpy(&halves, from, sizeof(halves));
    return __builtin_convertvector(halves, Ints);
}

// A subnormal f16 is converted as an integer, because many CPUs are slow to multiply subnormal floats.
inline Vec from_f16(Ints halves) {
    const Ints magnitude = halves & 0x7fff;
    const Ints rebiased = (magnitude << 13) + ((127 - 15) << 23);
    const Ints normal = rebiased | ((magnitude >= 0x7c00) & 0x7f800000);
    const auto subnormal = reinterpret_cast<Ints>(__builtin_convertvector(magnitude, Vec) * 0x1p-24F);
    const auto sign = reinterpret_cast<Bits>(halves & 0x8000) << 16;
    return from_bits(reinterpret_cast<Bits>(magnitude < 0x0400 ? subnormal : normal) | sign);
}

inline Vec splat_f16(uint16_t x) { return from_f16(Ints{x, x, x, x}); }
inline Vec load_f16(const char * from) { return from_f16(load_halves(from)); }
inline Vec load_bf16(const char * from) { return from_bits(reinterpret_cast<Bits>(load_halves(from)) << 16); }

// Loads four bytes, each into the top of a lane. Compilers would turn a plain conversion into scalar code.
inline Bits load_high_bytes(const char * from) {
    uint32_t bytes = 0;
    std::memcpy(&bytes, from, sizeof(bytes));
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    bytes = __builtin_bswap32(bytes);
#endif
    return Bits{bytes << 24, bytes << 16, bytes << 8, bytes};
}

inline Vec load_int8(const char * from) {
    return __builtin_convertvector(reinterpret_cast<Ints>(load_high_bytes(from)) >> 24, Vec);
}

// Loads the high or the low 4 bits of each byte, minus 8, as q4_0 stores its values.
inline Vec load_int4(const char * from, bool high) {
    return __builtin_convertvector(reinterpret_cast<Ints>(load_high_bytes(from) >> (high ? 28 : 24) & 15) - 8, Vec);
}

inline void store(float * to, Vec x) { std::memcpy(to, &x, sizeof(x)); }

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

// Returns `x` in the lanes where a < b, and `y` in the others.
inline Vec select_less(Vec a, Vec b, Vec x, Vec y) { return a < b ? x : y; }

// Returns the float whose exponent field holds the lowest bits of `x`.
inline Vec low_bits_to_exponent(Vec x) { return from_bits(bits_of(x) << 23); }

} // namespace ggml_paged::portable
