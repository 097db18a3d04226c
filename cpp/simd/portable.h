// The vector operations that the kernels are written in, for any CPU. This header and portable/gnu_vectors.h document
// them, and each instruction set has a header with the same operations. A Vec also supports +, -, * and /. No address
// needs to be aligned.
#pragma once

#include "cpp/common/compiler.h"

#if GGML_PAGED_GNU
#include "cpp/simd/portable/gnu_vectors.h"
#else
#include "cpp/simd/portable/arrays.h"
#endif

namespace ggml_paged::portable {

constexpr int lanes = 4;
constexpr int registers = 16; // The CPU can keep this many Vecs in registers.

// Returns `x` pinned in a register. The compiler might otherwise load a value again for each of its uses.
inline Vec in_register(Vec x) { return x; }

// Returns a * b + c.
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// Returns the largest lane of `x`, in every lane.
inline Vec max_across(Vec x) { return max(max(splat(x[0]), splat(x[1])), max(splat(x[2]), splat(x[3]))); }

// Equals select_less(a, b, splat(0), x). It is a separate operation because the softmax calls it for every score, and
// AVX2 and NEON can do it with a bitwise AND-NOT in place of a blend.
inline Vec zero_where_less(Vec x, Vec a, Vec b) { return select_less(a, b, splat(0), x); }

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
