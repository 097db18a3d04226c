// The kernels of kernel.h and their table of weight formats. This file is compiled once for each instruction set.
//
// A few tokens are multiplied straight from the unpacked codes, in registers. For more tokens, a part of the strip is
// unpacked once into a panel that stays in the L1 cache, and then multiplied by one tile of tokens after another.
// Both paths prefetch later strips evenly as they go, so that reading memory overlaps with the arithmetic.
#include "cpp/matmul/cpu/kernel.h"

#include "cpp/matmul/cpu/formats/grid_quants.h"
#include "cpp/matmul/cpu/formats/k_quants.h"
#include "cpp/matmul/cpu/formats/small_blocks.h"
#include "cpp/matmul/cpu/prefetcher.h"
#include "cpp/matmul/cpu/tile.h"
#include "cpp/simd/exponential.h"
#include "cpp/simd/tiles.h"
#include "cpp/versions/weight_types.h"

namespace ggml_paged::GGML_PAGED_ISA {
namespace {

// A strip has this many vectors of rows.
constexpr int strip_width = 2;

// Up to this many tokens are multiplied without a panel. A block of 256 needs more registers to unpack, which
// leaves fewer for tokens.
template <typename F>
constexpr int max_direct_tokens = F::Scheme::widens             ? 0
                                  : F::Scheme::has_float_scales ? 4
                                  : registers == 32             ? 3
                                                                : 2;

// From this many tokens on, 8-bit codes are widened to 16 bits, which is slower to unpack and faster to multiply.
constexpr int min_widened_tokens = 12;

// A tile has at most this many tokens. Floats need more sums in flight than integers, to hide the latency of an FMA.
template <typename S>
constexpr int max_tile_tokens = registers == 32 ? 6
                                : S::is_float   ? 5
                                                : 4;

// The codes of a panel take half of a 32 kB L1 cache.
constexpr size_t panel_bytes = 16384;

// Returns the weights of one of the strip's vectors of rows. A vector that would reach past the matrix is moved back,
// so that it ends with the last row.
const char * weights_of(const Strip & strip, int64_t vector) {
    const int64_t first = strip.first_row + vector * lanes;
    return strip.weights + (first + lanes <= strip.rows ? first : strip.rows - lanes) * strip.row_bytes;
}

template <typename F>
GGML_PAGED_INLINE typename F::Rows rows_at(const char * weights, size_t row_bytes, size_t block) {
    return {weights + block * F::bytes * F::Rows::interleave, row_bytes};
}

// A sink for `unpack` (see formats/format.h) that multiplies each group as it arrives.
template <typename F, int tokens>
struct Multiplier {
    using S = typename F::Scheme;

    Tile<S, 1, tokens> tile;
    WeightPrefetcher prefetcher;

    template <typename Scale>
    GGML_PAGED_INLINE void group(size_t index, const Ints * codes, Scale scale) {
        prefetcher.unpacked<F>(index);
        const Ints converted = tile_scale<S>(scale);
        tile.add_group(index, [&](size_t step, int) { return codes[step]; }, [&](int) { return converted; });
    }

    GGML_PAGED_INLINE void finish(const BlockScales & scales) { tile.finish_block(&scales); }
};

template <typename F, int tokens>
GGML_PAGED_NOINLINE GGML_PAGED_FLATTEN void multiply_directly(const Strip & strip, const char * weights,
                                                              WeightPrefetcher & prefetcher, Vec * totals) {
    Multiplier<F, tokens> sink{{strip.tokens, 0, totals, strip_width}, prefetcher};
    const size_t blocks = strip.dim / (F::blocks * F::Scheme::block_values);
    const size_t row_bytes = strip.row_bytes;
    for (size_t block = 0; block < blocks; ++block) {
        F::unpack(rows_at<F>(weights, row_bytes, block), sink);
    }
    sink.tile.finish();
    prefetcher = sink.prefetcher;
}

template <typename S>
struct Panel {
    struct UnpackedGroup {
        Ints codes[S::steps * (S::widens ? 2 : 1)][strip_width];
        Ints scale[strip_width];
        Ints start[strip_width]; // For widened codes, the weights' term of Winograd's inner product.
    };

    static constexpr size_t blocks = panel_bytes / (S::groups * sizeof(UnpackedGroup::codes));

    UnpackedGroup groups[blocks * S::groups];
    BlockScales scales[blocks][strip_width];
};

// A sink for `unpack` that stores one vector of rows in a panel.
template <typename F, typename S = typename F::Scheme>
struct PanelWriter {
    typename Panel<S>::UnpackedGroup * groups;
    BlockScales (*scales)[strip_width];
    size_t vector;
    WeightPrefetcher prefetcher;

    template <typename Scale>
    GGML_PAGED_INLINE void group(size_t index, const Ints * codes, Scale scale) {
        prefetcher.unpacked<F>(index);
        Ints products = splat_int(0);
        GGML_PAGED_UNROLL
        for (size_t step = 0; step < S::steps; ++step) {
            if constexpr (S::widens) {
                const Ints even = groups->codes[2 * step][vector] = even_bytes(codes[step]);
                const Ints odd = groups->codes[2 * step + 1][vector] = odd_bytes(codes[step]);
                products = add_half_dots(products, even, odd);
            } else {
                groups->codes[step][vector] = codes[step];
            }
        }
        if constexpr (S::widens) {
            groups->start[vector] = add_ints(~products, splat_int(1)); // This negates each lane.
        }
        groups->scale[vector] = tile_scale<S>(scale);
        ++groups;
    }

    // The fields are copied one by one, because GCC would copy the whole struct through general registers.
    GGML_PAGED_INLINE void finish(const BlockScales & block) {
        BlockScales & to = (*scales++)[vector];
        if constexpr (!S::has_float_scales) {
            to.scale = block.scale;
        }
        if constexpr (S::has_mins) {
            to.min_scale = block.min_scale;
            GGML_PAGED_UNROLL
            for (int i = 0; i < (S::has_float_scales ? 0 : S::min_pairs); ++i) {
                to.mins[i] = block.mins[i];
            }
        }
    }
};

template <typename F>
GGML_PAGED_NOINLINE GGML_PAGED_FLATTEN void fill_panel(const Strip & strip, size_t first, size_t blocks,
                                                       Panel<typename F::Scheme> & panel,
                                                       WeightPrefetcher & prefetcher) {
    const size_t row_bytes = strip.row_bytes;
    GGML_PAGED_NO_UNROLL
    for (int vector = 0; vector < strip_width; ++vector) {
        const char * weights = weights_of(strip, vector);
        PanelWriter<F> sink{panel.groups, panel.scales, static_cast<size_t>(vector), prefetcher};
        for (size_t block = first / F::blocks; block < (first + blocks) / F::blocks; ++block) {
            F::unpack(rows_at<F>(weights, row_bytes, block), sink);
        }
        prefetcher = sink.prefetcher;
    }
}

template <typename S, int tokens>
GGML_PAGED_NOINLINE GGML_PAGED_FLATTEN void multiply_panel(const Panel<S> & panel, size_t first, size_t blocks,
                                                           const MatmulToken * token, Vec * totals,
                                                           WeightPrefetcher & prefetcher) {
    Tile<S, strip_width, tokens> tile(token, first, totals, strip_width);
    WeightPrefetcher ahead = prefetcher;
    const auto * group = panel.groups;
    const auto add_block = [&]([[maybe_unused]] auto run_steps) {
        GGML_PAGED_NO_UNROLL
        for (size_t point = 0; point < S::prefetch_points; ++point) {
            ahead.next_part();
            constexpr size_t groups = S::groups / S::prefetch_points;
            GGML_PAGED_UNROLL
            for (size_t i = 0; i < groups; ++i, ++group) {
                const auto codes = [&](size_t step, int w) { return group->codes[step][w]; };
                const auto scale = [&](int w) { return group->scale[w]; };
                if constexpr (S::widens) {
                    tile.add_wide_group(point, codes, [&](int w) { return group->start[w]; }, scale);
                } else {
                    tile.template add_group<decltype(run_steps)::value>(point * groups + i, codes, scale);
                }
            }
        }
    };
    for (size_t block = 0; block < blocks; ++block) {
        if constexpr (S::has_long_runs) {
            if (tile.allows_long_runs()) {
                add_block(Count<2 * S::run_steps>());
            } else {
                add_block(Count<S::run_steps>());
            }
        } else {
            add_block(Count<S::run_steps>());
        }
        tile.finish_block(panel.scales[block]);
    }
    tile.finish();
    prefetcher = ahead;
}

GGML_PAGED_INLINE Vec apply(Epilogue epilogue, Vec sums, const float * operand) {
    switch (epilogue) {
        case Epilogue::none: return sums;
        case Epilogue::add: return sums + load(operand);
        case Epilogue::swiglu: return sums * silu(load(operand));
    }
    GGML_PAGED_UNREACHABLE();
}

// Serves a matrix's last strip if that is not full. Only the last lanes count in a vector that weights_of moved back.
GGML_PAGED_NOINLINE void write_partial_results(const Strip & strip, size_t first, size_t count, const Vec * totals) {
    for (size_t t = first; t < first + count; ++t) {
        const Vec * total = totals + t * strip_width;
        for (int64_t row = strip.first_row; row < strip.rows; row += lanes, ++total) {
            const int32_t rows = smaller(static_cast<int32_t>(strip.rows - row), lanes);
            float values[lanes] = {};
            std::memcpy(values + lanes - rows, strip.tokens[t].operand + row, rows * sizeof(float));
            store(values, apply(strip.epilogue, *total, values));
            std::memcpy(strip.tokens[t].result + row, values + lanes - rows, rows * sizeof(float));
        }
    }
}

// Applies the epilogue to the totals of `count` tokens, from `first` on, and stores their results.
GGML_PAGED_NOINLINE void write_results(const Strip & strip, size_t first, size_t count, const Vec * totals) {
    const Strip s = strip; // The compiler would otherwise read the fields again after each store.
    if (s.rows - s.first_row < int64_t{strip_width} * lanes) {
        write_partial_results(strip, first, count, totals);
        return;
    }
    for (size_t t = first; t < first + count; ++t) {
        const MatmulToken token = s.tokens[t];
        for (int64_t i = 0, row = s.first_row; i < strip_width; ++i, row += lanes) {
            store(token.result + row, apply(s.epilogue, totals[t * strip_width + i], token.operand + row));
        }
    }
}

GGML_PAGED_INLINE void prefetch_strip(const float * values) {
    GGML_PAGED_PREFETCH(values);
    GGML_PAGED_PREFETCH(values + (strip_width * lanes - 1));
}

// The tokens' results lie far apart and are not in the cache. So during the last panel, each tile prefetches its
// results and operands before it multiplies, and stores the results straight after.
template <typename S>
void multiply_by_panels(const Strip & strip, Vec * totals,
                        void (*fill)(const Strip &, size_t, size_t, Panel<S> &, WeightPrefetcher &),
                        size_t fill_parts) {
    Panel<S> panel;
    const size_t blocks = strip.dim / S::block_values;
    const size_t tiles = ceil_div(strip.token_count, max_tile_tokens<S>);
    WeightPrefetcher prefetcher(strip, strip_width, (strip_width * fill_parts + tiles) * blocks * S::prefetch_points);
    for (size_t first = 0; first < blocks; first += Panel<S>::blocks) {
        const bool is_last = blocks - first <= Panel<S>::blocks;
        const size_t count = is_last ? blocks - first : Panel<S>::blocks;
        fill(strip, first, count, panel, prefetcher);
        RowTiles<max_tile_tokens<S>>(strip.token_count).each([&](size_t token, auto tile) {
            constexpr int tokens = decltype(tile)::value;
            for (size_t t = token; is_last && t < token + tokens; ++t) {
                prefetch_strip(strip.tokens[t].result + strip.first_row);
                if (strip.epilogue != Epilogue::none) {
                    prefetch_strip(strip.tokens[t].operand + strip.first_row);
                }
            }
            multiply_panel<S, tokens>(panel, first, count, strip.tokens + token, totals + token * strip_width,
                                      prefetcher);
            if (is_last) {
                write_results(strip, token, tokens, totals);
            }
        });
    }
}

template <typename F>
void multiply_by_vectors(const Strip & strip, Vec * totals) {
    const int64_t vectors = strip.rows - strip.first_row > lanes ? strip_width : 1;
    const size_t points = strip.dim / F::Scheme::block_values * F::Scheme::prefetch_points;
    WeightPrefetcher prefetcher(strip, vectors, vectors * points * WeightPrefetcher::unpacking_parts<F>);
    for (int64_t vector = 0; vector < vectors; ++vector) {
        const char * weights = weights_of(strip, vector);
        with_count<max_direct_tokens<F>>(strip.token_count, [&](auto tokens) {
            multiply_directly<F, decltype(tokens)::value>(strip, weights, prefetcher, totals + vector);
        });
    }
    write_results(strip, 0, strip.token_count, totals);
}

template <typename F>
void multiply(const Strip & strip) {
    Vec totals[max_strip_tokens * strip_width];
    std::memset(totals, 0, sizeof(Vec) * strip_width * strip.token_count);
    if constexpr (max_direct_tokens<F> > 0) {
        if (strip.token_count <= max_direct_tokens<F>) {
            multiply_by_vectors<F>(strip, totals);
            return;
        }
    }
    multiply_by_panels<typename F::Scheme>(strip, totals, fill_panel<F>, WeightPrefetcher::unpacking_parts<F>);
}

template <typename F, typename S = typename F::Scheme>
constexpr StripKernel kernel = {strip_width * lanes, max_direct_tokens<F>,
                                S::block_values,     sizeof(typename S::Activations),
                                F::convert,          multiply<F>};

template <typename F>
const StripKernel & kernel_for(int64_t tokens) {
    if constexpr (F::Scheme::has_signed_bytes) {
        if (tokens >= min_widened_tokens) {
            return kernel<Widened<F>>;
        }
    }
    return kernel<F>;
}

constexpr bool is_avx512 = lanes == 16;

// The layout follows from the Rows that `F` unpacks. `ggml-paged bench matmul` shows the batches at which we gain.
template <typename F>
constexpr WeightFormat format(ggml_type type, int64_t min_batch = 1, int64_t min_routed_batch = 1) {
    return {type, F::Rows::interleave > 1, kernel_for<F>, min_batch, min_routed_batch};
}

constexpr WeightFormat formats[] = {
    format<Q80>(GGML_TYPE_Q8_0, 1, is_avx512 ? 2 : 1),
    format<Q40<PlainRows>>(GGML_TYPE_Q4_0),
    format<Q40<RepackedRows>>(GGML_TYPE_Q4_0),
    format<Q4K<PlainRows>>(GGML_TYPE_Q4_K, 1, is_avx512 ? 2 : 1),
    format<Q4K<RepackedRows>>(GGML_TYPE_Q4_K, 1, is_avx512 ? 2 : 1),
    format<Q6K>(GGML_TYPE_Q6_K),
    format<Q5K>(GGML_TYPE_Q5_K),
    format<Q50>(GGML_TYPE_Q5_0),
    format<Iq4Nl<PlainRows>>(GGML_TYPE_IQ4_NL),
    format<Iq4Nl<RepackedRows>>(GGML_TYPE_IQ4_NL),
    format<Iq4Xs>(GGML_TYPE_IQ4_XS),
    format<Mxfp4<PlainRows>>(GGML_TYPE_MXFP4),
    format<Mxfp4<RepackedRows>>(GGML_TYPE_MXFP4),
    format<Nvfp4>(by_version::nvfp4_type<ggml_type>(by_version::best)),
    format<Q41>(GGML_TYPE_Q4_1),
    format<Q51>(GGML_TYPE_Q5_1),
    format<Q20>(by_version::q2_0_type<ggml_type>(by_version::best)),
    format<Q2K<PlainRows>>(GGML_TYPE_Q2_K),
    format<Q2K<RepackedRows>>(GGML_TYPE_Q2_K),
    format<Q3K>(GGML_TYPE_Q3_K),
    format<Iq1S>(GGML_TYPE_IQ1_S),
    format<Iq1M>(GGML_TYPE_IQ1_M),
    format<Iq2Xxs>(GGML_TYPE_IQ2_XXS),
    format<Iq2Xs>(GGML_TYPE_IQ2_XS),
    format<Iq2S>(GGML_TYPE_IQ2_S),
    format<Iq3Xxs>(GGML_TYPE_IQ3_XXS),
    format<Iq3S>(GGML_TYPE_IQ3_S),
    format<HalfFloats<false>>(GGML_TYPE_F16, is_avx512 ? 64 : 32),
    format<HalfFloats<true>>(GGML_TYPE_BF16, is_avx512 ? INT64_MAX : 16), // ggml may have AVX-512's bf16 instructions.
};

} // namespace

extern const WeightFormats weight_formats = {formats, sizeof(formats) / sizeof(formats[0])};

} // namespace ggml_paged::GGML_PAGED_ISA
