// The inner loop of every quantised matmul. A vector of codes has four values of each of `lanes` rows, and is
// multiplied by four activations that are broadcast to all lanes. So no sum across lanes is ever needed.
#pragma once

#include "cpp/matmul/cpu/formats/format.h"
#include "cpp/matmul/cpu/kernel.h"

#include <type_traits>

namespace ggml_paged::GGML_PAGED_ISA {

// Converts a group's scale, as a format gives it, to the form that a tile multiplies by: floats, or an integer in both
// halves of each lane.
template <typename S>
GGML_PAGED_INLINE Ints tile_scale(Vec scale) {
    return bits_of(scale);
}

template <typename S>
GGML_PAGED_INLINE Ints tile_scale(Ints scale) {
    constexpr char low_halves[16] = {0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13};
    return S::pairs_groups  ? scale
           : S::adds_halves ? look_up(scale, splat_quarter(low_halves))
                            : bits_of(to_floats(scale));
}

// These widen the even or the odd signed bytes to halves.
GGML_PAGED_INLINE Ints even_bytes(Ints bytes) {
    return byte_pair_dots(splat_int(0x00010001), bytes);
}
GGML_PAGED_INLINE Ints odd_bytes(Ints bytes) {
    return byte_pair_dots(splat_int(0x01000100), bytes);
}

// Sums the products of `width` vectors of rows and `tokens` tokens, block after block. The order of the float
// operations is the same in a tile of any size, which makes the matmul batch-invariant.
template <typename S, int width, int tokens>
class Tile {
public:
    // `totals` is [token][stride], and the tile adds to the first `width` vectors for each token.
    GGML_PAGED_INLINE Tile(const MatmulToken * token, size_t first_block, Vec * totals, size_t stride)
        : totals_(totals), stride_(stride), at_(first_block * sizeof(Activations)) {
        GGML_PAGED_UNROLL
        for (int t = 0; t < tokens; ++t) {
            x_[t] = token[t].x;
        }
        each([&](int t, int w) { sums_[t][w] = S::has_float_scales ? total(t, w) : splat(0); });
    }

    // True if the current block of every token allows long runs.
    GGML_PAGED_INLINE bool allows_long_runs() const {
        int32_t all = 1;
        GGML_PAGED_UNROLL
        for (int t = 0; t < tokens; ++t) {
            all &= block(t).long_runs[0];
        }
        return all != 0;
    }

    // Adds one group's products to the sums. codes(step, w) and scale(w) return its weights for vector `w` of the rows.
    template <int run_steps = S::run_steps, typename CodesOf, typename ScaleOf>
    GGML_PAGED_INLINE void add_group(size_t group, const CodesOf & codes, const ScaleOf & scale) {
        GGML_PAGED_UNROLL
        for (size_t first = 0; first < S::steps; first += run_steps) {
            Ints dots[tokens][width];
            each([&](int t, int w) {
                dots[t][w] = splat_int(start_of<run_steps>(block(t), (group * S::steps + first) / run_steps));
            });
            GGML_PAGED_UNROLL
            for (size_t step = first; step < first + run_steps; ++step) {
                Ints held[width];
                GGML_PAGED_UNROLL
                for (int w = 0; w < width; ++w) {
                    held[w] = in_register(codes(step, w));
                }
                each([&](int t, int w) {
                    dots[t][w] = in_register<Dot>(add_step(dots[t][w], held[w], t, group, step));
                });
            }
            add_scaled(dots, scale);
        }
    }

    // Adds a group of widened codes. codes(2 * step, w) returns the even ones, and codes(2 * step + 1, w) the odd.
    //
    // It uses Winograd's inner product: a0 x0 + a1 x1 = (a0 + x1)(a1 + x0) - a0 a1 - x0 x1. That trades half of the
    // multiplications for additions, which more of the CPU's ports can do. The last two terms are summed in advance:
    // start(w) has those of the weights, and the activations have their own. The sums are exact, as in add_group.
    template <typename CodesOf, typename StartOf, typename ScaleOf>
    GGML_PAGED_INLINE void add_wide_group(size_t group, const CodesOf & codes, const StartOf & start,
                                          const ScaleOf & scale) {
        Ints dots[tokens][width];
        each([&](int t, int w) { dots[t][w] = add_ints(start(w), splat_int(block(t).sums[group])); });
        GGML_PAGED_UNROLL
        for (size_t step = 0; step < S::steps; ++step) {
            Ints even[width];
            Ints odd[width];
            GGML_PAGED_UNROLL
            for (int w = 0; w < width; ++w) {
                even[w] = in_register(codes(2 * step, w));
                odd[w] = in_register(codes(2 * step + 1, w));
            }
            each([&](int t, int w) {
                const Ints first = add_halves(even[w], odd_activations(t, group, step));
                const Ints second = add_halves(odd[w], even_activations(t, group, step));
                dots[t][w] = in_register<int32_t>(add_half_dots(dots[t][w], first, second));
            });
        }
        add_scaled(dots, scale);
    }

    // Ends a block, given its scales for each vector of rows.
    GGML_PAGED_INLINE void finish_block(const BlockScales * scales) {
        each([&](int t, int w) {
            if constexpr (!S::has_float_scales) {
                total(t, w) = fma(scaled_sum(t, w, scales[w]), splat(block(t).scale), total(t, w));
                sums_[t][w] = splat(0);
            } else if constexpr (S::has_mins) {
                sums_[t][w] = fma(scales[w].min_scale, from_bits(splat_int(block(t).sums[0])), sums_[t][w]);
            }
        });
        at_ += sizeof(Activations);
    }

    // Completes the totals, after the last block.
    GGML_PAGED_INLINE void finish() {
        if constexpr (S::has_float_scales) {
            each([&](int t, int w) { total(t, w) = sums_[t][w]; });
        }
    }

private:
    using Activations = typename S::Activations;
    using Dot = std::conditional_t<S::is_float, float, std::conditional_t<S::adds_halves, int16_t, int32_t>>;

    template <typename Visit>
    static GGML_PAGED_INLINE void each(const Visit & visit) {
        GGML_PAGED_UNROLL
        for (int t = 0; t < tokens; ++t) {
            GGML_PAGED_UNROLL
            for (int w = 0; w < width; ++w) {
                visit(t, w);
            }
        }
    }

    template <int run_steps>
    static GGML_PAGED_INLINE int32_t start_of(const Activations & x, size_t run) {
        if constexpr (S::has_offset) {
            return run_steps > S::run_steps ? x.long_runs[1 + run] : x.sums[run];
        } else {
            return 0;
        }
    }

    // Broadcasts four bytes of a token's current block.
    GGML_PAGED_INLINE Ints activations(int t, size_t word) const {
        int32_t four = 0;
        std::memcpy(&four, reinterpret_cast<const char *>(block(t).x) + 4 * word, sizeof(four));
        return splat_int(four);
    }

    GGML_PAGED_INLINE Ints even_activations(int t, size_t group, size_t step) const {
        return activations(t, 2 * group * S::steps + step + step / 4 * 4);
    }

    GGML_PAGED_INLINE Ints odd_activations(int t, size_t group, size_t step) const {
        return activations(t, 2 * group * S::steps + step + step / 4 * 4 + 4);
    }

    // Adds one step's products to `dots`. A 16-bit sum may wrap around between steps, but its final value fits.
    GGML_PAGED_INLINE Ints add_step(Ints dots, Ints codes, int t, size_t group, size_t step) const {
        if constexpr (S::is_float) {
            return bits_of(fma(from_bits(codes), from_bits(activations(t, step)), from_bits(dots)));
        } else if constexpr (S::has_signed_bytes) {
            return add_signed_byte_dots(dots, codes, activations(t, group * S::steps + step));
        } else {
            return add_byte_dots(dots, codes, activations(t, group * S::steps + step));
        }
    }

    // Adds the dot products of a run of steps to the sums.
    template <typename ScaleOf>
    GGML_PAGED_INLINE void add_scaled(const Ints (&dots)[tokens][width], const ScaleOf & scale) {
        each([&](int t, int w) {
            Vec & sum = sums_[t][w];
            if constexpr (S::is_float) {
                sum = sum + from_bits(dots[t][w]);
            } else if constexpr (S::has_float_scales) {
                const Ints whole = S::adds_halves ? half_dots(dots[t][w], splat_int(0x10001)) : dots[t][w];
                sum = fma(to_floats(whole), from_bits(scale(w)) * splat(block(t).scale), sum);
            } else if constexpr (S::adds_halves) {
                sum = from_bits(in_register<int32_t>(add_half_dots(bits_of(sum), dots[t][w], scale(w))));
            } else {
                sum = fma(to_floats(dots[t][w]), from_bits(scale(w)), sum);
            }
        });
    }

    // Returns the dot product of a block of 256, but for the activations' scale.
    GGML_PAGED_INLINE Vec scaled_sum(int t, int w, const BlockScales & scales) const {
        const Vec sum = scales.scale * (S::adds_halves ? to_floats(bits_of(sums_[t][w])) : sums_[t][w]);
        if constexpr (S::has_mins) {
            Ints mins = half_dots(scales.mins[0], splat_int(block(t).sums[0]));
            GGML_PAGED_UNROLL
            for (int i = 1; i < S::min_pairs; ++i) {
                mins = add_half_dots(mins, scales.mins[i], splat_int(block(t).sums[i]));
            }
            return fma(-scales.min_scale, to_floats(mins), sum);
        } else {
            return sum;
        }
    }

    GGML_PAGED_INLINE const Activations & block(int t) const {
        return *reinterpret_cast<const Activations *>(x_[t] + at_);
    }
    GGML_PAGED_INLINE Vec & total(int t, int w) const { return totals_[t * stride_ + w]; }

    Vec * totals_;
    size_t stride_;
    size_t at_; // The offset of the current block in each token's activations.
    const char * x_[tokens];

    // With blocks of 32, these are the running totals. With blocks of 256, they are the sums of the current block only,
    // and under Scheme::adds_halves they hold integers.
    Vec sums_[tokens][width];
};

} // namespace ggml_paged::GGML_PAGED_ISA
