// The types whose blocks have at most 64 values, and only float scales. See format.h.
#pragma once

#include "cpp/matmul/cpu/formats/format.h"

namespace ggml_paged::GGML_PAGED_ISA {

// An f16 scale, and 32 signed bytes.
struct Q80 : Format<Bytes32, PlainRows, 34, byte_offset> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints codes[8];
        rows.read_words<8>(2, codes);
        GGML_PAGED_UNROLL
        for (Ints & code : codes) {
            code = code ^ splat_byte(offset);
        }
        sink.group(0, codes, rows.read_f16(0));
        sink.finish(BlockScales{});
    }
};

// An f16 scale, and 32 nibbles. Repacking flips the top bit of each nibble.
template <typename Rows>
struct Q40 : Format<Small32, Rows, 18, 8> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints codes[8];
        read_nibbles(rows, 2, codes, [](Ints nibbles) { return nibbles ^ splat_byte(Rows::interleave > 1 ? 8 : 0); });
        sink.group(0, codes, rows.read_f16(0));
        sink.finish(BlockScales{});
    }
};

// Reads the 32 nibbles at `at`, and puts a fifth bit on each. Those bits begin `skipped` bytes into the words of
// `head`.
template <int skipped>
GGML_PAGED_INLINE void read_five_bits(const PlainRows & rows, size_t at, const Ints * head, Ints * codes) {
    read_nibbles(rows, at, codes, [](Ints nibbles) { return nibbles; });
    GGML_PAGED_UNROLL
    for (int i = 0; i < 8; ++i) {
        const int nibble = 2 * skipped + i;
        codes[i] = codes[i] | spread_nibble<4>(head[nibble / 8], nibble % 8);
    }
}

// An f16 scale, the fifth bits of the 32 codes, and their nibbles.
struct Q50 : Format<Small32, PlainRows, 22, 16> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints head[4];
        Ints codes[8];
        rows.read_words<4>(0, head);
        read_five_bits<2>(rows, 6, head, codes);
        sink.group(0, codes, low_f16_to_floats(head[0]));
        sink.finish(BlockScales{});
    }
};

// An f16 scale and an f16 min; in q5_1, the fifth bits of the 32 codes; and their nibbles.
template <typename S, bool has_fifth_bits>
struct NibblesAndMin : Format<S, PlainRows, has_fifth_bits ? 24 : 20, 0> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const PlainRows & rows, Sink & sink) {
        Ints head[4];
        Ints codes[8];
        rows.read_words<4>(0, head);
        if constexpr (has_fifth_bits) {
            read_five_bits<4>(rows, 8, head, codes);
        } else {
            read_nibbles(rows, 4, codes, [](Ints nibbles) { return nibbles; });
        }
        BlockScales block; // NOLINT(cppcoreguidelines-pro-type-member-init): a block of 32 has no `mins`
        f16_pairs_to_floats(head[0], block.scale, block.min_scale);
        sink.group(0, codes, block.scale);
        sink.finish(block);
    }
};

using Q41 = NibblesAndMin<FourBits32, false>;
using Q51 = NibblesAndMin<FiveBits32, true>;

// An f16 scale, and 64 codes of 2 bits, four in each byte. A step takes one code from each byte of a word, so each 16
// activations are transposed to match.
struct Q20 : Format<Small32, PlainRows, 18, 1, 2> {
    static constexpr auto convert = quantise<Scheme, offset, Order::transposed>;

    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints words[4];
        rows.read_words<4>(2, words);
        const Vec scale = rows.read_f16(0);
        GGML_PAGED_UNROLL
        for (int half = 0; half < 2; ++half) {
            Ints codes[8];
            GGML_PAGED_UNROLL
            for (int i = 0; i < 8; ++i) {
                codes[i] = bit_field(words[2 * half + i / 4], i % 4 * 2, 2);
            }
            sink.group(0, codes, scale);
            sink.finish(BlockScales{});
        }
    }
};

// An f16 scale, and 32 nibbles that index iq4_values.
template <typename Rows>
struct Iq4Nl : Format<Bytes32, Rows, 18, byte_offset> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints codes[8];
        read_indices<byte_offset>(rows, 2, codes, iq4_values);
        sink.group(0, codes, rows.read_f16(0));
        sink.finish(BlockScales{});
    }
};

// These are the floats of 4 bits, doubled to make integers.
constexpr int8_t fp4_values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// An exponent e, and 32 indices into fp4_values. The scale is 2^(e - 128).
template <typename Rows>
struct Mxfp4 : Format<Small32, Rows, 17, 12> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints codes[8];
        read_indices<12>(rows, 1, codes, fp4_values);
        const Ints exponent = rows.read_byte(0);
        const Ints normal = shift_left(add_ints(exponent, splat_int(-1)), 23);
        const Ints subnormal = shift_left(splat_int(1 << 21), exponent) & splat_int(3 << 21);
        sink.group(0, codes, from_bits(max_ints(normal, subnormal)));
        sink.finish(BlockScales{});
    }
};

// Four scales in unsigned E4M3, and for each of them 8 bytes of indices into fp4_values, the first 8 in the low
// nibbles.
struct Nvfp4 : Format<Small32In16s, PlainRows, 36, 12, 2> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        const Ints table = table_of<offset>(fp4_values);
        Ints scales = rows.read_word(0);
        GGML_PAGED_NO_UNROLL
        for (size_t half = 0; half < 2; ++half, scales = shift_right(scales, 16)) {
            Ints words[4];
            rows.read_words<4>(4 + 16 * half, words);
            // Moved up by 7 bits, an E4M3 is an f16 that is 256 times smaller. ggml takes its NaN, here 240, for zero.
            Vec as_f16[2];
            f16_pairs_to_floats(shift_left(widen_pair(scales, 0) & splat_byte(0x7f), 7), as_f16[0], as_f16[1]);
            GGML_PAGED_UNROLL
            for (int group = 0; group < 2; ++group) {
                Ints codes[4];
                GGML_PAGED_UNROLL
                for (int i = 0; i < 4; ++i) {
                    codes[i] = look_up(table, bit_field(words[2 * group + i % 2], i / 2 * 4, 4));
                }
                const Vec scale = as_f16[group] * splat(128);
                sink.group(group, codes, zero_where_less(scale, splat(224), scale));
            }
            sink.finish(BlockScales{});
        }
    }
};

// 16 floats of 16 bits.
template <bool is_bf16>
struct HalfFloats {
    using Scheme = FloatScheme;
    using Rows = PlainRows;
    static constexpr size_t bytes = 32;
    static constexpr size_t blocks = 1;
    static constexpr auto convert = is_bf16 ? round_to_bf16 : keep_floats;

    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints words[8];
        Ints codes[16];
        rows.read_words<8>(0, words);
        GGML_PAGED_UNROLL
        for (size_t i = 0; i < 8; ++i) {
            Vec low = from_bits(shift_left(words[i], 16));
            Vec high = from_bits(words[i] & splat_int(~0xffff));
            if constexpr (!is_bf16) {
                f16_pairs_to_floats(words[i], low, high);
            }
            codes[2 * i] = bits_of(low);
            codes[2 * i + 1] = bits_of(high);
        }
        sink.group(0, codes, splat(1));
        sink.finish(BlockScales{});
    }
};

} // namespace ggml_paged::GGML_PAGED_ISA
