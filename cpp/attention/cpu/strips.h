// The matrix product of a wide task. The lanes run along the rows.
#pragma once

#include "cpp/attention/cpu/base.h"

namespace ggml_paged::GGML_PAGED_ISA {

// The rows are cut into panels. A product keeps a strip of a panel in registers.
constexpr int panel_vectors = 3;
constexpr int panel_rows = panel_vectors * lanes;
constexpr int longest_strip = 8;

template <int vectors>
constexpr int strip_of = longest_strip * vectors <= tile_sums ? longest_strip : longest_strip / 2;

// Where sum `n` of a strip lies in [i][panel_rows].
template <int vectors>
constexpr int strip_offset(int n) {
    return n / vectors * panel_rows + n % vectors * lanes;
}

// sums[i][row] += a[i * a_stride] * b[row], or = if it `starts` them.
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

// c[i][row] = (c[i][row] * keep[row], or 0 without `keep`) + sum over j < depth of a(i, j) * b[j][row], for i < strip.
// `b` and `c` are `panel_rows` wide, of which `vectors` are used.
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
