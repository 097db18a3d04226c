// The vector operations that the kernels are written in, for any CPU. Each instruction set has a header with the same
// operations. A Vec also supports +, -, * and /. No address needs to be aligned.
#pragma once

#include <cstdint>

namespace ggml_paged::portable {

using Vec = float __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
constexpr int lanes = 4;
constexpr int registers = 16; // The CPU can keep this many Vecs in registers.

inline Bits bits_of(Vec x) { return reinterpret_cast<Bits>(x); }
inline Vec from_bits(Bits x) { return reinterpret_cast<Vec>(x); }

inline Vec splat(float x) { return Vec{x, x, x, x}; }

inline Vec load(const float * from) {
    Vec x;
    __builtin_memcpy(&x, from, sizeof(x));
    return x;
}

// Loads four 16-bit patterns, each into the low half of a lane.
inline Ints load_halves(const char * from) {
    using Halves = uint16_t __attribute__((vector_size(8)));
    Halves halves;
    __builtin_memcpy(&halves, from, sizeof(halves));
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
    __builtin_memcpy(&bytes, from, sizeof(bytes));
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

// Returns `x` pinned in a register. The compiler might otherwise load a value again for each of its uses.
inline Vec in_register(Vec x) { return x; }

inline void store(float * to, Vec x) { __builtin_memcpy(to, &x, sizeof(x)); }

// Returns a * b + c.
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

// Returns the largest lane of `x`, in every lane.
inline Vec max_across(Vec x) { return max(max(splat(x[0]), splat(x[1])), max(splat(x[2]), splat(x[3]))); }

// Returns `x` in the lanes where a < b, and `y` in the others.
inline Vec select_less(Vec a, Vec b, Vec x, Vec y) { return a < b ? x : y; }

// Equals select_less(a, b, splat(0), x). It is a separate operation because the softmax calls it for every score, and
// AVX2 and NEON can do it with a bitwise AND-NOT in place of a blend.
inline Vec zero_where_less(Vec x, Vec a, Vec b) { return a < b ? splat(0) : x; }

// Returns the float whose exponent field holds the lowest bits of `x`.
inline Vec low_bits_to_exponent(Vec x) { return from_bits(bits_of(x) << 23); }

// store_sums adds neighbours in this list of lanes, then neighbouring sums, and so on.
constexpr int sum_order[lanes] = {0, 2, 1, 3};

// Sums the lanes of each vector. Writes the sums of a and b at `ab`, and those of c and d at `cd`.
inline void store_sums(Vec a, Vec b, Vec c, Vec d, float * ab, float * cd) {
    const auto sum = [](Vec x) { return (x[0] + x[2]) + (x[1] + x[3]); };
    ab[0] = sum(a);
    ab[1] = sum(b);
    cd[0] = sum(c);
    cd[1] = sum(d);
}

// A Group holds 32 integers of 16 bits. This version stores them as floats, because not every CPU multiplies integers
// as fast.
struct Group {
    Vec parts[8];
};

template <typename Part>
inline Group group_of(const Part & part) {
    return {{part(0), part(4), part(8), part(12), part(16), part(20), part(24), part(28)}};
}

inline Group load_int8_group(const char * from) {
    return group_of([&](int first) { return load_int8(from + first); });
}

// Loads the low 4 bits of each of 16 bytes, and then the high 4 bits of each.
inline Group load_int4_group(const char * from) {
    return group_of([&](int first) { return load_int4(from + first % 16, first >= 16); });
}

// Multiplies 32 floats by `factor` and rounds them. The results must fit in 16 bits. This version keeps floats, and so
// does not round.
inline Group round_to_group(const float * from, Vec factor) {
    return group_of([&](int first) { return load(from + first) * factor; });
}

// Returns lanes that add up to the dot product. The values of one of the two groups must fit in 8 bits.
inline Vec dot(const Group & a, const Group & b) {
    Vec sum = a.parts[0] * b.parts[0];
    for (int i = 1; i < 8; ++i) {
        sum = fma(a.parts[i], b.parts[i], sum);
    }
    return sum;
}

} // namespace ggml_paged::portable
