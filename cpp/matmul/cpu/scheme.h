// A Scheme is the integer arithmetic that several types of weights share, with the form of activations that it needs.
//
// A row of weights is a series of blocks, each with a float scale. A block of 256 values, as in the K-quants, is
// divided into groups that each have an integer scale as well. In a block of 32 values, only its one or two groups have
// scales, which are floats. A weight's code is the integer that these scales multiply.
#pragma once

#include "cpp/matmul/cpu/kernel.h"
#include "cpp/simd/vector.h"

namespace ggml_paged::GGML_PAGED_ISA {

enum class Codes : uint8_t {
    four_bits_and_min, // The codes are unsigned, and each group subtracts a minimum.
    five_bits_and_min,
    small,      // The codes are signed, and small enough that the sum of half a group's products fits in 16 bits.
    six_bits,   // The codes are signed, and the sum of eight products fits in 16 bits.
    seven_bits, // The codes are signed, and the sum of only four products fits.
    bytes,      // The codes are any signed bytes.
    wide_bytes, // Signed bytes, widened to 16 bits like the activations. Without VNNI this is faster for a batch.
};

// Without VNNI, the two halves of a lane are summed apart. So with `pairs_groups`, two of a type's groups of 16 count
// as one of 32, each in its own half and with its own scale. The sums are then widened half as often.
template <int block_size, int group_size, Codes codes, bool pairs = false>
struct Scheme {
    static constexpr bool pairs_groups = pairs;
    static constexpr int block_values = block_size;
    static constexpr int group_values = group_size;
    static constexpr int groups = block_values / group_values;

    // The kernels prefetch at this many points of a block.
    static constexpr int prefetch_points = block_values / 32;

    // A step multiplies four values in each lane.
    static constexpr int steps = group_values / 4;

    static constexpr bool is_float = false;
    static constexpr bool has_float_scales = block_values == 32;
    static constexpr bool has_mins = codes == Codes::four_bits_and_min || codes == Codes::five_bits_and_min;

    static constexpr int min_pairs = pairs_groups ? groups : (groups + 1) / 2;

    // The CPU multiplies unsigned codes, so signed codes are unpacked with an offset. Each group's sum then starts from
    // a value that takes the offset out again.
    static constexpr bool has_offset = !has_mins && (has_vnni || (codes != Codes::bytes && codes != Codes::wide_bytes));

    // Without VNNI, products are added in 16 bits for a run of steps, and only then widened.
    static constexpr bool adds_halves = !has_vnni && (has_mins || has_offset);
    static constexpr int run_steps = !adds_halves                                                    ? steps
                                     : codes == Codes::seven_bits                                    ? 2
                                     : codes == Codes::five_bits_and_min || codes == Codes::six_bits ? 4
                                                                                                     : steps;
    static constexpr int runs = block_values / 4 / run_steps;

    // A run is short enough for the largest activations, which hardly ever come together. Where a block's activations
    // are small enough for codes of this magnitude, runs of twice the length give the same sums.
    static constexpr bool has_long_runs = run_steps < steps && !has_float_scales;
    static constexpr int largest_code = codes == Codes::seven_bits ? 43 : 31;

    static constexpr bool has_signed_bytes = !has_vnni && codes == Codes::bytes;
    static constexpr bool widens = codes == Codes::wide_bytes;

    // One block of a token's quantised activations.
    struct Activations {
        // Widened values are in the order that widen_group stores them in.
        int8_t x[block_values * (widens ? 2 : 1)];
        float scale;

        // With mins, each entry holds the sums of two groups of `x`, in 16 bits each; or, in a block of 32, the bits of
        // their sum times `scale`. Otherwise an entry is the value from which a run's dot product starts.
        int32_t sums[has_mins ? min_pairs : runs];

        // The first entry is 1 if long runs fit. The others are the values from which their dot products start.
        int32_t long_runs[has_long_runs && has_offset ? 1 + runs / 2 : 1];
    };
};

// Weights in f16 or bf16 have no scales. Their codes are f32, and a step multiplies one value in each lane.
struct FloatScheme {
    static constexpr int block_values = min_block_values;
    static constexpr int groups = 1;
    static constexpr int prefetch_points = 1;
    static constexpr int steps = block_values;
    static constexpr int run_steps = steps;
    static constexpr bool is_float = true;
    static constexpr bool has_float_scales = true;
    static constexpr bool has_mins = false;
    static constexpr bool has_offset = false;
    static constexpr bool pairs_groups = false;
    static constexpr bool has_long_runs = false;
    static constexpr bool adds_halves = false;
    static constexpr bool has_signed_bytes = false;
    static constexpr bool widens = false;

    struct Activations {
        float x[block_values];
    };
};

// VNNI sums in 32 bits however large the codes are, so with it several schemes are the same and share their code.
using Bytes32 = Scheme<32, 32, Codes::bytes>;
using Small32 = Scheme<32, 32, has_vnni ? Codes::bytes : Codes::small>;
using Small32In16s = Scheme<32, 16, Codes::small>;
using FourBits32 = Scheme<32, 32, Codes::four_bits_and_min>;
using FiveBits32 = Scheme<32, 32, has_vnni ? Codes::four_bits_and_min : Codes::five_bits_and_min>;
using TwoBits256 = Scheme<256, has_vnni ? 16 : 32, Codes::four_bits_and_min, !has_vnni>;
using Small256InPairs = Scheme<256, has_vnni ? 16 : 32, Codes::small, !has_vnni>;
using FourBits256 = Scheme<256, 32, Codes::four_bits_and_min>;
using FiveBits256 = Scheme<256, 32, has_vnni ? Codes::four_bits_and_min : Codes::five_bits_and_min>;
using Small256 = Scheme<256, 16, Codes::small>;
using Small256In32s = Scheme<256, 32, has_vnni ? Codes::bytes : Codes::small>;
using SixBits256In32s = Scheme<256, 32, has_vnni ? Codes::bytes : Codes::six_bits>;
using SevenBits256 = Scheme<256, 16, has_vnni ? Codes::small : Codes::seven_bits>;
using SevenBits256In32s = Scheme<256, 32, has_vnni ? Codes::bytes : Codes::seven_bits>;
using Bytes256 = Scheme<256, 32, Codes::bytes>;

constexpr int byte_offset = has_vnni ? 128 : 0;

inline int32_t from_halves(int32_t low, int32_t high) {
    return static_cast<int32_t>((static_cast<uint32_t>(low) & 0xffff) | static_cast<uint32_t>(high) << 16);
}

template <typename S, int offset>
void prepare_long_runs(typename S::Activations & block) {
    constexpr int values = 8 * S::run_steps;
    bool fit = true;
    for (size_t i = 0; i < S::runs / 2; ++i) {
        const HalfSums magnitudes = half_sums_of<values, true>(block.x + values * i);
        fit = fit && magnitudes.low <= INT16_MAX / S::largest_code && magnitudes.high <= INT16_MAX / S::largest_code;
        if constexpr (S::has_offset) {
            const HalfSums sums = half_sums_of<values>(block.x + values * i);
            block.long_runs[1 + i] = from_halves(-offset * sums.low, -offset * sums.high);
        }
    }
    block.long_runs[0] = fit ? 1 : 0;
}

// The order of each 16 quantised activations.
enum class Order : uint8_t { plain, transposed };

// Quantises activations as ggml does: to q8_0 or q8_1 for blocks of 32, and to q8_K for blocks of 256. ggml's q8_K may
// negate both the codes and the scale, which changes no product.
template <typename S, int offset, Order order = Order::plain>
void quantise(const float * x, int64_t dim, char * to) {
    auto * block = reinterpret_cast<typename S::Activations *>(to);
    for (const float * end = x + dim; x < end; x += S::block_values, ++block) {
        Vec tops[2] = {};
        GGML_PAGED_UNROLL
        for (size_t i = 0; i < S::block_values / lanes; ++i) {
            tops[i % 2] = max(tops[i % 2], from_bits(bits_of(load(x + i * lanes)) & splat_int(INT32_MAX)));
        }
        const float top = first_lane(max_across(max(tops[0], tops[1])));
        const float factor = top != 0 ? 127 / top : 0;
        block->scale = S::has_float_scales ? rounded_to_f16(top / 127) : top != 0 ? 1 / factor : 0;
        for (size_t i = 0; i < S::block_values; i += 32) {
            if constexpr (S::widens) {
                int8_t bytes[32];
                round_to_bytes(x + i, splat(factor), bytes);
                block->sums[i / 32] = widen_group(bytes, block->x + 2 * i);
            } else {
                round_to_bytes(x + i, splat(factor), block->x + i);
            }
        }
        for (size_t i = 0; order == Order::transposed && i < S::block_values; i += 16) {
            transpose_bytes(block->x + i);
        }
        for (size_t i = 0; S::pairs_groups && i < S::block_values; i += 32) {
            interleave_halves(block->x + i);
        }

        const auto total_of = [&](size_t group) {
            return half_sums_of<S::group_values>(block->x + group * S::group_values).total();
        };
        if constexpr (S::has_mins && S::has_float_scales) {
            const float sum = rounded_to_f16(top / 127 * static_cast<float>(total_of(0)));
            std::memcpy(block->sums, &sum, sizeof(sum));
        } else if constexpr (S::has_mins && S::pairs_groups) {
            for (size_t i = 0; i < S::groups; ++i) {
                const HalfSums sums = half_sums_of<32>(block->x + 32 * i);
                block->sums[i] = from_halves(sums.low, sums.high);
            }
        } else if constexpr (S::has_mins) {
            for (size_t i = 0; i < S::groups / 2; ++i) {
                block->sums[i] = from_halves(total_of(2 * i), total_of(2 * i + 1));
            }
        } else if constexpr (S::has_offset) {
            for (size_t i = 0; i < S::runs; ++i) {
                const HalfSums sums = half_sums_of<4 * S::run_steps>(block->x + 4 * S::run_steps * i);
                block->sums[i] =
                    S::adds_halves ? from_halves(-offset * sums.low, -offset * sums.high) : -offset * sums.total();
            }
        }
        if constexpr (S::has_long_runs) {
            prepare_long_runs<S, offset>(*block);
        }
    }
}

// ggml multiplies f16 weights by activations in f32.
inline void keep_floats(const float * x, int64_t dim, char * to) {
    std::memcpy(to, x, dim * sizeof(float));
}

// ggml multiplies bf16 weights by activations that it rounds to the nearest bf16, with ties to even.
inline void round_to_bf16(const float * x, int64_t dim, char * to) {
    for (int64_t i = 0; i < dim; i += lanes) {
        const Ints bits = bits_of(load(x + i));
        const Ints half = add_ints(shift_right(bits, 16) & splat_int(1), splat_int(0x7fff));
        store(reinterpret_cast<float *>(to) + i, from_bits(add_ints(bits, half) & splat_int(~0xffff)));
    }
}

} // namespace ggml_paged::GGML_PAGED_ISA
