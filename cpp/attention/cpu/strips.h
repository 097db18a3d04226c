// The matmul of a prefill task. The vector lanes run along the rows.
#pragma once

#include "cpp/simd/tiles.h"

namespace ggml_paged::GGML_PAGED_ISA {

// The rows are divided into panels. The matmul keeps one strip in registers: the sums of a panel's rows for a few keys,
// or for a few dimensions of V.
constexpr int panel_vectors = 3;
constexpr int panel_rows = panel_vectors * lanes;
constexpr int longest_strip = 8;

template <int vectors>
constexpr int strip_of = longest_strip * vectors <= tile_sums ? longest_strip : longest_strip / 2;

// Returns the offset of sum `n` of a strip in an array of shape [i][panel_rows].
template <int vectors>
constexpr int strip_offset(int n) {
    return n / vectors * panel_rows + n % vectors * lanes;
}

// Adds a[i * a_stride] * b[row] to sums[i][row]. If `starts` is set, it overwrites the sums instead.
template <int vectors, bool starts = false>
GGML_PAGED_INLINE void add_to_strip(Vec * sums, const float * a, size_t a_stride, const float * b) {
    Vec row[vectors];
    GGML_PAGED_UNROLL
    for (int v = 0; v < vectors; ++v) {
        row[v] = load(b + v * lanes);
    }
    GGML_PAGED_UNROLL
    for (int i = 0; i < strip_of<vectors>; ++i) {
        const Vec x = splat(a[i * a_stride]);
        GGML_PAGED_UNROLL
        for (int v = 0; v < vectors; ++v) {
            sums[i * vectors + v] = starts ? x * row[v] : fma(x, row[v], sums[i * vectors + v]);
        }
    }
}

// For each `i` of a strip, sets c[i][row] to c[i][row] * keep[row] plus the sum of a(i, j) * b[j][row] over j < depth.
// If `keep` is null, the first term is 0. `b` and `c` are `panel_rows` wide, and the first `vectors` vectors are used.
template <int vectors>
void multiply_strip(const float * a, size_t a_i_stride, size_t a_j_stride, const float * b, int32_t depth,
                    const float * keep, float * c) {
    constexpr int count = strip_of<vectors> * vectors;
    Vec sums[count];
    GGML_PAGED_UNROLL
    for (int n = 0; n < count; ++n) {
        sums[n] = keep != nullptr ? load(c + strip_offset<vectors>(n)) * load(keep + n % vectors * lanes) : splat(0);
    }
    GGML_PAGED_UNROLL_TWICE
    for (int32_t j = 0; j < depth; ++j, a += a_j_stride, b += panel_rows) {
        add_to_strip<vectors>(sums, a, a_i_stride, b);
    }
    GGML_PAGED_UNROLL
    for (int n = 0; n < count; ++n) {
        store(c + strip_offset<vectors>(n), sums[n]);
    }
}

} // namespace ggml_paged::GGML_PAGED_ISA
