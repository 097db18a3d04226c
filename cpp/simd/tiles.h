// Register tiling for matmuls: a tile of the result stays in vector registers while the operands stream past it.
#pragma once

#include "cpp/simd/vector.h"

namespace ggml_paged::GGML_PAGED_ISA {

// A tile keeps its sums in this many vectors. The other registers hold operands.
constexpr int tile_sums = registers * 3 / 4;

template <int count>
struct Count {
    static constexpr int value = count;
};

// Turns a `count` from 1 to `most` into a compile-time constant, by calling visit(Count<count>()).
template <int most, typename Visit>
GGML_PAGED_INLINE void with_count(int32_t count, const Visit & visit) {
    if (count == most) {
        visit(Count<most>());
    } else if constexpr (most > 1) {
        with_count<most - 1>(count, visit);
    }
}

// Divides rows into the fewest tiles of at most `most` rows each.
template <int most>
class RowTiles {
public:
    explicit RowTiles(int32_t rows) : rows_(rows), size_(ceil_div(rows, ceil_div(rows, most))) {}

    // Calls visit(first row, Count<rows in the tile>()) for each tile.
    template <typename Visit>
    GGML_PAGED_INLINE void each(const Visit & visit) const {
        for (int32_t first = 0; first < rows_; first += size_) {
            with_count<most>(smaller(size_, rows_ - first),
                             [&](auto count) { visit(static_cast<size_t>(first), count); });
        }
    }

private:
    int32_t rows_;
    int32_t size_;
};

// Computes sums[r][i] += row(r) * column(i). The operands of the shorter side stay in registers.
template <int rows, int width, typename Row, typename Column>
GGML_PAGED_INLINE void add_outer_product(Vec * sums, const Row & row, const Column & column) {
    constexpr bool hold_rows = rows <= width;
    constexpr int shorter = hold_rows ? rows : width;
    Vec held[shorter];
    GGML_PAGED_UNROLL
    for (int i = 0; i < shorter; ++i) {
        held[i] = hold_rows ? row(i) : column(i);
    }
    GGML_PAGED_UNROLL
    for (int j = 0; j < rows + width - shorter; ++j) {
        const Vec x = hold_rows ? column(j) : row(j);
        GGML_PAGED_UNROLL
        for (int i = 0; i < shorter; ++i) {
            Vec & sum = hold_rows ? sums[i * width + j] : sums[j * width + i];
            sum = fma(held[i], x, sum);
        }
    }
}

} // namespace ggml_paged::GGML_PAGED_ISA
