// Weights in floats times rows of f32. Each value is one chain a lane and a sum across them, in a tile of any size.
#pragma once

#include "cpp/attention/cpu/steps.h"

namespace ggml_paged::GGML_PAGED_ISA {

constexpr int product_width = 4; // vectors of weights in a tile
constexpr int product_rows = tile_sums / product_width;

// The last, incomplete vector, with zeros after it.
template <typename Format>
Vec read_rest(const void * vector, size_t first, size_t dim) {
    constexpr size_t value_bytes = Format::group_bytes / group_values;
    float rest[lanes] = {};
    __builtin_memcpy(rest, static_cast<const char *>(vector) + first * value_bytes, (dim - first) * value_bytes);
    return Format::read(reinterpret_cast<const char *>(rest), 0);
}

// `ahead`: bytes from each of the weights to what is requested meanwhile.
template <typename Format, int rows>
GGML_PAGED_APART void multiply_tile(const char * const * weights, size_t ahead, size_t dim, const float * x,
                                    size_t x_stride, float * result, size_t result_stride) {
    constexpr size_t vector_bytes = Format::group_bytes / group_vectors;
    Vec sums[rows * product_width];
    GGML_PAGED_UNROLL
    for (int i = 0; i < rows * product_width; ++i) {
        sums[i] = splat(0);
    }
    const size_t vectors = dim / lanes;
    GGML_PAGED_UNROLL_TWICE
    for (size_t v = 0; v < vectors; ++v) {
        add_outer_product<rows, product_width>(
            sums, [&](size_t r) { return in_register(load(x + r * x_stride + v * lanes)); },
            [&](int i) { return Format::read(weights[i], v); });
        __builtin_prefetch(weights[0] + ahead + v * vector_bytes * product_width);
        if constexpr (vector_bytes * product_width > line_bytes) {
            __builtin_prefetch(weights[0] + ahead + v * vector_bytes * product_width + line_bytes);
        }
    }
    if (dim % lanes != 0) {
        Vec rests[rows + product_width];
        for (size_t i = 0; i < rows + product_width; ++i) {
            rests[i] = i < rows ? read_rest<F32>(x + i * x_stride, vectors * lanes, dim)
                                : read_rest<Format>(weights[i - rows], vectors * lanes, dim);
        }
        add_outer_product<rows, product_width>(
            sums, [&](int r) { return rests[r]; }, [&](int i) { return rests[rows + i]; });
    }
    GGML_PAGED_UNROLL
    for (size_t r = 0; r < rows; ++r) {
        const Vec * row = sums + r * product_width;
        store_sums(row[0], row[1], row[2], row[3], result + r * result_stride, result + r * result_stride + 2);
    }
}

// The weights from `first` on, a tile's width or what is left of them, times `count` rows from `first_row` on.
template <typename Format>
void multiply_column(const Product & product, int64_t first, int64_t first_row, int32_t count) {
    const size_t stride = product.weights.cell_stride;
    const int32_t width =
        product.last - first < product_width ? static_cast<int32_t>(product.last - first) : product_width;
    const char * weights[product_width];
    for (int32_t i = 0; i < product_width; ++i) {
        weights[i] = product.weights.data + (first + smaller(i, width - 1)) * stride;
    }
    const int32_t tile_rows = ceil_div(count, ceil_div(count, product_rows));
    for (int32_t row = 0; row < count; row += tile_rows) {
        const int32_t rows = smaller(tile_rows, count - row);
        float * const result = product.result + (first_row + row) * product.result_stride + first;
        float spare[product_rows][product_width];
        const bool whole = width == product_width;
        with_count<product_rows>(rows, [&](auto n) {
            multiply_tile<Format, decltype(n)::value>(
                weights, product_width * stride, product.weights.dim, product.x + (first_row + row) * product.x_stride,
                product.x_stride, whole ? result : spare[0], whole ? product.result_stride : product_width);
        });
        for (int32_t r = 0; !whole && r < rows; ++r) {
            __builtin_memcpy(result + r * product.result_stride, spare[r], width * sizeof(float));
        }
    }
}

inline void multiply(const Product & product) {
    // Few enough to stay in the second cache while the weights go by.
    constexpr int32_t block_rows = 72;
    const Rows::Type type = product.weights.type;
    const auto column = type == Rows::Type::f16    ? multiply_column<F16>
                        : type == Rows::Type::bf16 ? multiply_column<Bf16>
                                                   : multiply_column<F32>;
    for (int64_t row = 0; row < product.rows; row += block_rows) {
        const int32_t count = product.rows - row < block_rows ? static_cast<int32_t>(product.rows - row) : block_rows;
        for (int64_t first = product.first; first < product.last; first += product_width) {
            column(product, first, row, count);
        }
    }
}

} // namespace ggml_paged::GGML_PAGED_ISA
