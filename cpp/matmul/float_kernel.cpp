// The kernel of float_matmul.h. The build compiles this file once for each instruction set.
//
// Each value is summed in one chain for each lane, and then across the lanes. That order is the same in a tile of any
// size, which makes the kernel batch-invariant.
#include "cpp/matmul/float_matmul.h"
#include "cpp/simd/float_formats.h"
#include "cpp/simd/tiles.h"

namespace ggml_paged::GGML_PAGED_ISA {
namespace {

// A tile multiplies this many rows of the weights by up to `max_tile_rows` rows of x.
constexpr int tile_columns = 4;
constexpr int max_tile_rows = tile_sums / tile_columns;

// Reads the values from `first` to before `dim`, which do not fill a vector, and pads them with zeros.
template <typename Format>
Vec read_rest(const void * vector, size_t first, size_t dim) {
    constexpr size_t value_bytes = Format::group_bytes / group_values;
    float rest[lanes] = {};
    std::memcpy(rest, static_cast<const char *>(vector) + first * value_bytes, (dim - first) * value_bytes);
    return Format::read(reinterpret_cast<const char *>(rest), 0);
}

// Computes one tile. Meanwhile it prefetches the weights of the next tile, which lie `ahead` bytes further on.
template <typename Format, int rows>
GGML_PAGED_NOINLINE void multiply_tile(const char * const * weights, size_t ahead, size_t dim, const float * x,
                                       size_t x_stride, float * result, size_t result_stride) {
    constexpr size_t vector_bytes = Format::group_bytes / group_vectors;
    Vec sums[rows * tile_columns];
    GGML_PAGED_UNROLL
    for (int i = 0; i < rows * tile_columns; ++i) {
        sums[i] = splat(0);
    }
    const size_t vectors = dim / lanes;
    GGML_PAGED_UNROLL_TWICE
    for (size_t v = 0; v < vectors; ++v) {
        add_outer_product<rows, tile_columns>(
            sums, [&](size_t r) { return in_register(load(x + r * x_stride + v * lanes)); },
            [&](int i) { return Format::read(weights[i], v); });
        GGML_PAGED_PREFETCH(weights[0] + ahead + v * vector_bytes * tile_columns);
        if constexpr (vector_bytes * tile_columns > line_bytes) {
            GGML_PAGED_PREFETCH(weights[0] + ahead + v * vector_bytes * tile_columns + line_bytes);
        }
    }
    if (dim % lanes != 0) {
        Vec rests[rows + tile_columns];
        for (size_t i = 0; i < rows + tile_columns; ++i) {
            rests[i] = i < rows ? read_rest<F32>(x + i * x_stride, vectors * lanes, dim)
                                : read_rest<Format>(weights[i - rows], vectors * lanes, dim);
        }
        add_outer_product<rows, tile_columns>(
            sums, [&](int r) { return rests[r]; }, [&](int i) { return rests[rows + i]; });
    }
    GGML_PAGED_UNROLL
    for (size_t r = 0; r < rows; ++r) {
        const Vec * row = sums + r * tile_columns;
        store_sums(row[0], row[1], row[2], row[3], result + r * result_stride, result + r * result_stride + 2);
    }
}

// Multiplies one tile's width of weights, starting at `first`, by `count` rows of x, starting at `first_row`. The last
// column of tiles may be narrower.
template <typename Format>
void multiply_column(const FloatMatmul & matmul, int64_t first, int64_t first_row, int32_t count) {
    const size_t stride = matmul.weight_stride;
    const int32_t width = matmul.last - first < tile_columns ? static_cast<int32_t>(matmul.last - first) : tile_columns;
    const char * weights[tile_columns];
    for (int32_t i = 0; i < tile_columns; ++i) {
        weights[i] = matmul.weights + (first + smaller(i, width - 1)) * stride;
    }
    const bool whole = width == tile_columns;
    RowTiles<max_tile_rows>(count).each([&](size_t row, auto tile) {
        constexpr int rows = decltype(tile)::value;
        const float * x = matmul.x + (first_row + row) * matmul.x_stride;
        float * const result = matmul.result + (first_row + row) * matmul.result_stride + first;
        float spare[rows][tile_columns]; // A narrower tile is written here, and then copied.
        multiply_tile<Format, rows>(weights, tile_columns * stride, matmul.dim, x, matmul.x_stride,
                                    whole ? result : spare[0], whole ? matmul.result_stride : tile_columns);
        for (int32_t r = 0; !whole && r < rows; ++r) {
            std::memcpy(result + r * matmul.result_stride, spare[r], width * sizeof(float));
        }
    });
}

// For rows of weights this short, such as a LoRA adapter's B, calling multiply_tile would cost more than its work.
constexpr int32_t max_short_dim = 64;
constexpr int max_short_rows = 3;

// Computes the whole tiles from `matmul.first` to before `last`, with the same sums as multiply_tile. It reads whole
// vectors, which may reach into the next rows of the weights, and multiplies those values by zero.
template <typename Format, int rows>
GGML_PAGED_NOINLINE void multiply_short(const FloatMatmul & matmul, int64_t last, size_t first_row) {
    constexpr size_t ahead_bytes = 2048;
    float x[rows][max_short_dim] = {};
    for (size_t r = 0; r < rows; ++r) {
        std::memcpy(x[r], matmul.x + (first_row + r) * matmul.x_stride, matmul.dim * sizeof(float));
    }
    const size_t vectors = ceil_div(matmul.dim, lanes);
    const size_t stride = matmul.weight_stride;
    const size_t result_stride = matmul.result_stride;
    const char * weights = matmul.weights + matmul.first * stride;
    float * const result = matmul.result + first_row * result_stride;
    for (int64_t column = matmul.first; column < last; column += tile_columns, weights += tile_columns * stride) {
        for (size_t offset = 0; offset < tile_columns * stride; offset += line_bytes) {
            GGML_PAGED_PREFETCH(weights + ahead_bytes + offset);
        }
        Vec sums[rows * tile_columns];
        GGML_PAGED_UNROLL
        for (int i = 0; i < rows * tile_columns; ++i) {
            sums[i] = splat(0);
        }
        for (size_t v = 0; v < vectors; ++v) {
            add_outer_product<rows, tile_columns>(
                sums, [&](size_t r) { return load(x[r] + v * lanes); },
                [&](size_t i) { return Format::read(weights + i * stride, v); });
        }
        GGML_PAGED_UNROLL
        for (size_t r = 0; r < rows; ++r) {
            const Vec * row = sums + r * tile_columns;
            float * to = result + r * result_stride + column;
            store_sums(row[0], row[1], row[2], row[3], to, to + 2);
        }
    }
}

// Computes as many columns as multiply_short can, and returns the first column that remains.
template <typename Format>
int64_t multiply_if_short(const FloatMatmul & matmul) {
    constexpr size_t value_bytes = Format::group_bytes / group_values;
    if (matmul.dim > max_short_dim || matmul.weight_stride != matmul.dim * value_bytes) {
        return matmul.first;
    }
    const int64_t overread_rows = ceil_div(ceil_div(matmul.dim, lanes) * lanes, matmul.dim) - 1;
    const int64_t columns = matmul.last - matmul.first - overread_rows;
    if (columns < tile_columns) {
        return matmul.first;
    }
    const int64_t last = matmul.first + columns / tile_columns * tile_columns;
    RowTiles<max_short_rows>(static_cast<int32_t>(matmul.rows)).each([&](size_t row, auto tile) {
        multiply_short<Format, decltype(tile)::value>(matmul, last, row);
    });
    return last;
}

template <typename Format>
void multiply_as(const FloatMatmul & matmul) {
    // This many rows of x stay in the L2 cache while the weights stream past.
    constexpr int32_t block_rows = 72;
    const int64_t first_column = multiply_if_short<Format>(matmul);
    for (int64_t row = 0; row < matmul.rows; row += block_rows) {
        const int32_t count = matmul.rows - row < block_rows ? static_cast<int32_t>(matmul.rows - row) : block_rows;
        for (int64_t first = first_column; first < matmul.last; first += tile_columns) {
            multiply_column<Format>(matmul, first, row, count);
        }
    }
}

void multiply(const FloatMatmul & matmul) {
    if (matmul.rows == 0) {
        return;
    }
    switch (matmul.weight_type) {
        case GGML_TYPE_F16: multiply_as<F16>(matmul); break;
        case GGML_TYPE_BF16: multiply_as<Bf16>(matmul); break;
        default: multiply_as<F32>(matmul); break;
    }
}

} // namespace

extern const FloatKernel float_kernel = multiply;

} // namespace ggml_paged::GGML_PAGED_ISA
