// The kernels of kernel.h. The build compiles this file once for each instruction set.
//
// A few tokens are multiplied straight from the unpacked codes, in registers. For more tokens, a part of the strip is
// unpacked once into a panel that stays in the L1 cache, and then multiplied by one tile of tokens after another.
// Both paths prefetch the next strip evenly as they go, so that reading memory overlaps with the arithmetic.
#include "cpp/matmul/cpu/kernel.h"

#include "cpp/matmul/cpu/tile.h"
#include "cpp/simd/tiles.h"

namespace ggml_paged::GGML_PAGED_ISA {
namespace {

// A strip has this many vectors of rows.
constexpr int strip_width = 2;

// Blocks of 5 and 6 bits need so many registers to unpack that a panel pays sooner.
template <typename F>
constexpr int max_direct_tokens = F::bytes >= Q5K::bytes ? 3 : 4;

// Widening bytes makes them slower to unpack and faster to multiply.
constexpr int min_widened_tokens = 12;

// Floats need more sums in flight than integers do, to hide the latency of an FMA.
template <typename S>
constexpr int max_tile_tokens = registers == 32 ? 6
                                : S::is_float   ? 5
                                                : 4;

// The codes of a panel take half of a 32 kB L1 cache.
constexpr size_t panel_bytes = 16384;

GGML_PAGED_INLINE void prefetch_to_l2(const char * address) {
    GGML_PAGED_PREFETCH_TO_L2(address);
}

// Prefetches a range of memory in equal parts.
class Prefetcher {
public:
    Prefetcher(const char * from, size_t bytes, size_t parts)
        : at_(from), lines_(ceil_div(bytes, parts * line_bytes)), step_(ceil_div(bytes, parts * lines_)) {}

    GGML_PAGED_INLINE void next_part() {
        GGML_PAGED_NO_UNROLL
        for (size_t i = 0; i < lines_; ++i, at_ += step_) {
            prefetch_to_l2(at_);
        }
    }

private:
    const char * at_;
    size_t lines_;
    size_t step_;
};

// Returns the weights of one of the strip's vectors of rows. A vector that would pass the last row is moved back.
const char * weights_of(const Strip & strip, int64_t vector) {
    const int64_t first = strip.first_row + vector * lanes;
    return strip.weights + (first + lanes <= strip.rows ? first : strip.rows - lanes) * strip.row_bytes;
}

template <typename F>
GGML_PAGED_INLINE typename F::Rows rows_at(const char * weights, size_t row_bytes, size_t block) {
    return {weights + block * F::bytes * F::Rows::interleave, row_bytes};
}

// The sink of the direct path.
template <typename F, int tokens>
struct Multiplier {
    using S = typename F::Scheme;

    Tile<S, 1, tokens> tile;
    const char * ahead;

    template <typename Scale>
    GGML_PAGED_INLINE void group(size_t index, const Ints * codes, Scale scale) {
        constexpr size_t bytes = lanes * F::bytes / S::groups;
        GGML_PAGED_UNROLL
        for (size_t at = 0; at < bytes; at += line_bytes) {
            prefetch_to_l2(ahead + at);
        }
        ahead += bytes;
        const Ints converted = tile_scale<S>(scale);
        tile.add_group(index, [&](size_t step, int) { return codes[step]; }, [&](int) { return converted; });
    }

    GGML_PAGED_INLINE void finish(const BlockScales & scales) { tile.finish_block(&scales); }
};

template <typename F, int tokens>
GGML_PAGED_NOINLINE GGML_PAGED_FLATTEN void multiply_directly(const Strip & strip, const char * weights,
                                                              const char * ahead, Vec * totals) {
    Multiplier<F, tokens> sink{{strip.tokens, 0, totals, strip_width}, ahead};
    const size_t blocks = strip.dim / F::Scheme::block_values;
    const size_t row_bytes = strip.row_bytes;
    for (size_t block = 0; block < blocks; ++block) {
        F::unpack(rows_at<F>(weights, row_bytes, block), sink);
    }
    sink.tile.finish();
}

template <typename S>
struct Panel {
    struct UnpackedGroup {
        Ints codes[S::steps * (S::widens ? 2 : 1)][strip_width];
        Ints scale[strip_width];
        Ints start[strip_width]; // Only widened codes have this.
    };

    static constexpr size_t blocks = panel_bytes / (S::groups * sizeof(UnpackedGroup::codes));

    UnpackedGroup groups[blocks * S::groups];
    BlockScales scales[S::groups > 1 ? blocks : 1][strip_width];
};

// The sink that fills one vector's part of a panel.
template <typename S>
struct PanelWriter {
    typename Panel<S>::UnpackedGroup * groups;
    BlockScales (*scales)[strip_width];
    size_t vector;

    template <typename Scale>
    GGML_PAGED_INLINE void group(size_t /*index*/, const Ints * codes, Scale scale) {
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

    // GCC would copy the whole struct through general registers.
    GGML_PAGED_INLINE void finish(const BlockScales & block) {
        BlockScales & to = (*scales++)[vector];
        to.scale = block.scale;
        if constexpr (S::has_mins) {
            to.min_scale = block.min_scale;
            GGML_PAGED_UNROLL
            for (int i = 0; i < 4; ++i) {
                to.mins[i] = block.mins[i];
            }
        }
    }
};

template <typename F>
GGML_PAGED_NOINLINE GGML_PAGED_FLATTEN void fill_panel(const Strip & strip, size_t first, size_t blocks,
                                                       Panel<typename F::Scheme> & panel) {
    const size_t row_bytes = strip.row_bytes;
    GGML_PAGED_NO_UNROLL
    for (int vector = 0; vector < strip_width; ++vector) {
        const char * weights = weights_of(strip, vector);
        PanelWriter<typename F::Scheme> sink{panel.groups, panel.scales, static_cast<size_t>(vector)};
        for (size_t block = first; block < first + blocks; ++block) {
            F::unpack(rows_at<F>(weights, row_bytes, block), sink);
        }
    }
}

template <typename S, int tokens>
GGML_PAGED_NOINLINE GGML_PAGED_FLATTEN void multiply_panel(const Panel<S> & panel, size_t first, size_t blocks,
                                                           const MatmulToken * token, Vec * totals,
                                                           Prefetcher & prefetcher) {
    Tile<S, strip_width, tokens> tile(token, first, totals, strip_width);
    Prefetcher ahead = prefetcher;
    const auto * group = panel.groups;
    for (size_t block = 0; block < blocks; ++block) {
        GGML_PAGED_NO_UNROLL
        for (size_t index = 0; index < S::groups; ++index, ++group) {
            ahead.next_part();
            const auto codes = [&](size_t step, int w) { return group->codes[step][w]; };
            const auto scale = [&](int w) { return group->scale[w]; };
            if constexpr (S::widens) {
                tile.add_wide_group(index, codes, [&](int w) { return group->start[w]; }, scale);
            } else {
                tile.add_group(index, codes, scale);
            }
        }
        if constexpr (S::groups > 1) {
            tile.finish_block(panel.scales[block]);
        }
    }
    tile.finish();
    prefetcher = ahead;
}

// Copies the totals of `count` tokens, from `first` on, to their results.
GGML_PAGED_NOINLINE void write_results(const Strip & strip, size_t first, size_t count, const Vec * totals) {
    const int64_t rows = strip.rows - strip.first_row;
    for (size_t t = first; t < first + count; ++t) {
        float * result = strip.tokens[t].result + strip.first_row;
        for (int64_t vector = 0; vector < strip_width && vector * lanes < rows; ++vector) {
            const Vec * total = totals + t * strip_width + vector;
            const int64_t left = rows - vector * lanes;
            if (left >= lanes) {
                store(result + vector * lanes, *total);
            } else { // The vector was moved back, so its last lanes hold these rows.
                std::memcpy(result + vector * lanes, reinterpret_cast<const float *>(total + 1) - left,
                            left * sizeof(float));
            }
        }
    }
}

// The tokens' results lie far apart and are not in the cache. So the last panel prefetches and writes them tile by
// tile.
template <typename S>
void multiply_by_panels(const Strip & strip, Vec * totals, void (*fill)(const Strip &, size_t, size_t, Panel<S> &)) {
    Panel<S> panel;
    const size_t blocks = strip.dim / S::block_values;
    const size_t tiles = ceil_div(strip.token_count, max_tile_tokens<S>);
    Prefetcher prefetcher(strip.next, strip.row_bytes * strip_width * lanes, tiles * blocks * S::groups);
    for (size_t first = 0; first < blocks; first += Panel<S>::blocks) {
        const bool is_last = blocks - first <= Panel<S>::blocks;
        const size_t count = is_last ? blocks - first : Panel<S>::blocks;
        fill(strip, first, count, panel);
        RowTiles<max_tile_tokens<S>>(strip.token_count).each([&](size_t token, auto tile) {
            constexpr int tokens = decltype(tile)::value;
            for (size_t t = token; is_last && t < token + tokens; ++t) {
                const float * result = strip.tokens[t].result + strip.first_row;
                GGML_PAGED_PREFETCH(result);
                GGML_PAGED_PREFETCH(result + (strip_width * lanes - 1));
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
    for (int64_t vector = 0; vector < strip_width; ++vector) {
        const char * weights = weights_of(strip, vector);
        const char * ahead = vector + 1 < strip_width ? weights + lanes * strip.row_bytes : strip.next;
        with_count<max_direct_tokens<F>>(strip.token_count, [&](auto tokens) {
            multiply_directly<F, decltype(tokens)::value>(strip, weights, ahead, totals + vector);
        });
    }
    write_results(strip, 0, strip.token_count, totals);
}

template <typename F>
void multiply(const Strip & strip) {
    Vec totals[max_strip_tokens * strip_width];
    std::memset(totals, 0, sizeof(Vec) * strip_width * strip.token_count);
    if constexpr (!F::Scheme::widens) {
        if (strip.token_count <= max_direct_tokens<F>) {
            multiply_by_vectors<F>(strip, totals);
            return;
        }
    }
    multiply_by_panels<typename F::Scheme>(strip, totals, fill_panel<F>);
}

template <typename F, typename S = typename F::Scheme>
constexpr StripKernel kernel = {strip_width * lanes, S::block_values, sizeof(typename S::Activations), F::convert,
                                multiply<F>};

template <typename F>
const StripKernel & kernel_for(int64_t tokens) {
    if constexpr (F::Scheme::has_signed_bytes) {
        if (tokens >= min_widened_tokens) {
            return kernel<Widened<F>>;
        }
    }
    return kernel<F>;
}

const StripKernel & kernel_of(WeightFormat format, int64_t tokens) {
    switch (format) {
        case WeightFormat::q8_0: return kernel_for<Q80>(tokens);
        case WeightFormat::q4_0: return kernel_for<Q40<PlainRows>>(tokens);
        case WeightFormat::q5_0: return kernel_for<Q50>(tokens);
        case WeightFormat::iq4_nl: return kernel_for<Iq4Nl<PlainRows>>(tokens);
        case WeightFormat::mxfp4: return kernel_for<Mxfp4<PlainRows>>(tokens);
        case WeightFormat::q4_k: return kernel_for<Q4K<PlainRows>>(tokens);
        case WeightFormat::q5_k: return kernel_for<Q5K>(tokens);
        case WeightFormat::q6_k: return kernel_for<Q6K>(tokens);
        case WeightFormat::iq4_xs: return kernel_for<Iq4Xs>(tokens);
        case WeightFormat::q4_0_x8: return kernel_for<Q40<RepackedRows>>(tokens);
        case WeightFormat::iq4_nl_x8: return kernel_for<Iq4Nl<RepackedRows>>(tokens);
        case WeightFormat::mxfp4_x8: return kernel_for<Mxfp4<RepackedRows>>(tokens);
        case WeightFormat::q4_k_x8: return kernel_for<Q4K<RepackedRows>>(tokens);
        case WeightFormat::f16: return kernel_for<HalfFloats<false>>(tokens);
        case WeightFormat::bf16: return kernel_for<HalfFloats<true>>(tokens);
    }
    GGML_PAGED_UNREACHABLE();
}

} // namespace

extern const KernelTable strip_kernels = kernel_of;

} // namespace ggml_paged::GGML_PAGED_ISA
