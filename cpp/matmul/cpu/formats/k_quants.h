// The types whose blocks have 256 values, in groups with integer scales, and store each code by itself. See format.h.
#pragma once

#include "cpp/matmul/cpu/formats/format.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Reads the 32 bytes that have bits of two groups of 16, in the order that the scheme multiplies them in.
template <typename S, typename Rows>
GGML_PAGED_INLINE void read_two_groups(const Rows & rows, size_t offset, Ints * words) {
    if constexpr (S::pairs_groups) {
        Ints plain[8];
        rows.template read_words<8>(offset, plain);
        GGML_PAGED_UNROLL
        for (size_t i = 0; i < 4; ++i) {
            pair_halves(plain[i], plain[4 + i], words + 2 * i);
        }
    } else {
        rows.template read_words<8>(offset, words);
    }
}

// Passes on the codes of two groups of 16. Each half of `scales` has the scale of one.
template <typename S, typename Sink>
GGML_PAGED_INLINE void two_groups(Sink & sink, size_t pair, const Ints * codes, Ints scales) {
    if constexpr (S::pairs_groups) {
        sink.group(pair, codes, scales);
    } else {
        sink.group(2 * pair, codes, shift_right_signed(shift_left(scales, 16), 16));
        sink.group(2 * pair + 1, codes + 4, shift_right_signed(scales, 16));
    }
}

// 16 bytes with a group's scale in the low nibble and its min in the high one; 64 bytes of codes; and two f16 scales.
// In each half of the block, each 32 values have one pair of the bits of 32 bytes. Repacking puts the f16 scales first,
// and interleaves the groups' bytes two at a time.
template <typename Rows>
struct Q2K : Format<TwoBits256, Rows, 84, 0> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        constexpr bool is_repacked = Rows::interleave > 1;
        Ints scales[4];
        BlockScales block; // NOLINT(cppcoreguidelines-pro-type-member-init): every field is set below
        if constexpr (is_repacked) {
            block.scale = rows.read_f16(0);
            block.min_scale = rows.read_f16(2);
            GGML_PAGED_UNROLL
            for (size_t i = 0; i < 4; ++i) {
                scales[i] = rows.read_half(4 + 4 * i) | shift_left(rows.read_half(6 + 4 * i), 16);
            }
        } else {
            f16_pairs_to_floats(rows.read_word(68, 3), block.scale, block.min_scale);
            rows.template read_words<4>(0, scales);
        }
        Ints pairs[8];
        GGML_PAGED_UNROLL
        for (int i = 0; i < 8; ++i) {
            pairs[i] = widen_pair(bit_field(scales[i / 2], 0, 4), i % 2);
            block.mins[i] = widen_pair(bit_field(scales[i / 2], 4, 4), i % 2);
        }
        GGML_PAGED_NO_UNROLL
        for (size_t half = 0; half < 2; ++half) {
            Ints words[8];
            read_two_groups<TwoBits256>(rows, (is_repacked ? 20 : 16) + 32 * half, words);
            GGML_PAGED_UNROLL
            for (int pair = 0; pair < 4; ++pair) {
                Ints codes[8];
                GGML_PAGED_UNROLL
                for (int i = 0; i < 8; ++i) {
                    codes[i] = bit_field(words[i], 2 * pair, 2);
                }
                two_groups<TwoBits256>(sink, 4 * half + pair, codes, pairs[4 * half + pair]);
            }
        }
        sink.finish(block);
    }
};

// 32 bytes whose bit i is the third bit of a code among the values from 32 i on; the other two bits, as in q2_K; the
// nibbles of the 16 groups' scales, those of the first 8 in the low nibbles; their upper two bits; and an f16 scale.
struct Q3K : Format<Small256InPairs, PlainRows, 110, 4> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints tail[4];
        Ints pairs[8];
        rows.read_words<4>(92, tail);
        GGML_PAGED_UNROLL
        for (int i = 0; i < 8; ++i) {
            const Ints scales = bit_field(tail[1 + i / 2 % 2], i / 4 * 4, 4) | bit_field(tail[3], i / 2 * 2, 2, 4);
            pairs[i] = add_halves(widen_pair(scales, i % 2), splat_int(from_halves(-32, -32)));
        }
        Ints third_bits[8];
        read_two_groups<Scheme>(rows, 0, third_bits);
        GGML_PAGED_NO_UNROLL
        for (size_t half = 0; half < 2; ++half) {
            Ints words[8];
            read_two_groups<Scheme>(rows, 32 + 32 * half, words);
            GGML_PAGED_UNROLL
            for (int pair = 0; pair < 4; ++pair) {
                Ints codes[8];
                GGML_PAGED_UNROLL
                for (int i = 0; i < 8; ++i) {
                    codes[i] = bit_field(words[i], 2 * pair, 2) | bit_field(third_bits[i], pair, 1, 2);
                }
                two_groups<Scheme>(sink, 4 * half + pair, codes, pairs[4 * half + pair]);
            }
            for (Ints & bits : third_bits) {
                bits = shift_right(bits, 4);
            }
        }
        sink.finish({low_f16_to_floats(shift_right(rows.read_word(94, 3), 16)), splat(0), {}});
    }
};

// The first 16 bytes of q4_K and q5_K: two f16 scales, and a 6-bit scale and min for each of the 8 groups.
class ScalesAndMins {
public:
    // Three words hold the 6-bit values. The first has the scales of groups 0 to 3, and the second has their mins. The
    // top two bits of those bytes, and the nibbles of the third word, make the values of groups 4 to 7.
    GGML_PAGED_INLINE explicit ScalesAndMins(const PlainRows & rows) {
        Ints words[4];
        rows.read_words<4>(0, words);
        scale_ = low_f16_to_floats(words[0]);
        min_scale_ = low_f16_to_floats(shift_right(words[0], 16));
        scales_[0] = bit_field(words[1], 0, 6);
        mins_[0] = bit_field(words[2], 0, 6);
        scales_[1] = bit_field(words[3], 0, 4) | bit_field(words[1], 6, 2, 4);
        mins_[1] = bit_field(words[3], 4, 4) | bit_field(words[2], 6, 2, 4);
    }

    // Repacked weights have the same encoding, transposed: three words hold one group's values for all eight rows.
    GGML_PAGED_INLINE explicit ScalesAndMins(const RepackedRows & rows)
        : scale_(rows.read_f16(0)), min_scale_(rows.read_f16(2)) {
        const auto decode = [](Ints word, Ints nibbles) {
            constexpr char transposed[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
            const Ints values = (word & splat_by_fours(0x3f3f3f3f, 0)) | (nibbles & splat_by_fours(0, 0x0f0f0f0f)) |
                                (shift_right(word, 2) & splat_by_fours(0, 0x30303030));
            return look_up(values, splat_quarter(transposed));
        };
        GGML_PAGED_UNROLL
        for (size_t half = 0; half < 2; ++half) {
            Ints words[4];
            GGML_PAGED_UNROLL
            for (size_t i = 0; i < 4; ++i) {
                words[i] = rows.read_shared(32 + 12 * (4 * half + i));
            }
            transpose_quarters(words);
            scales_[half] = decode(words[0], words[2]);
            mins_[half] = decode(words[1], shift_right(words[2], 4));
        }
    }

    GGML_PAGED_INLINE Ints scale_of(int group) const { return unsigned_byte(scales_[group / 4], group % 4); }

    GGML_PAGED_INLINE BlockScales block_scales() const {
        const auto pair = [&](int i) { return widen_pair(mins_[i / 2], i % 2); };
        return {scale_, min_scale_, {pair(0), pair(1), pair(2), pair(3)}};
    }

private:
    Vec scale_;
    Vec min_scale_;
    Ints scales_[2]; // Each byte of a lane holds the scale of one group.
    Ints mins_[2];
};

// ScalesAndMins; in q5_K, 32 bytes whose bit g is the fifth bit of a code in group g; and 32 bytes for each pair of
// groups, with the first group's codes in the low nibbles and the second's in the high nibbles.
template <typename S, typename Rows, bool has_fifth_bits>
struct NibblesAndMins : Format<S, Rows, has_fifth_bits ? 176 : 144, 0> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        const ScalesAndMins head(rows);
        Ints fifth_bits[8] = {};
        if constexpr (has_fifth_bits) {
            rows.template read_words<8>(16, fifth_bits);
        }
        GGML_PAGED_UNROLL
        for (int first = 0; first < 8; first += 2) {
            Ints words[8];
            rows.template read_words<8>((has_fifth_bits ? 48 : 16) + 16 * first, words);
            GGML_PAGED_UNROLL
            for (int group = first; group < first + 2; ++group) {
                Ints codes[8];
                GGML_PAGED_UNROLL
                for (int i = 0; i < 8; ++i) {
                    codes[i] = bit_field(words[i], group % 2 * 4, 4) | bit_field(fifth_bits[i], group, 1, 4);
                }
                sink.group(group, codes, head.scale_of(group));
            }
        }
        sink.finish(head.block_scales());
    }
};

template <typename Rows>
using Q4K = NibblesAndMins<FourBits256, Rows, false>;
using Q5K = NibblesAndMins<FiveBits256, PlainRows, true>;

// 128 bytes of nibbles, 64 bytes of the upper two bits, 16 signed scales and an f16 scale. In each half of the block,
// values 0 to 63 have the low nibbles, and each 32 values have one pair of the upper bits.
struct Q6K : Format<Small256, PlainRows, 210, 32> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints scales[4];
        rows.read_words<4>(192, scales);
        GGML_PAGED_NO_UNROLL
        for (size_t half = 0; half < 2; ++half) {
            Ints nibbles[16];
            Ints upper[8];
            rows.read_words<8>(64 * half, nibbles);
            rows.read_words<8>(128 + 32 * half, upper);
            GGML_PAGED_UNROLL
            for (int group = 0; group < 8; ++group) {
                if (group == 2) {
                    rows.read_words<8>(64 * half + 32, nibbles + 8);
                }
                Ints codes[4];
                GGML_PAGED_UNROLL
                for (int i = 0; i < 4; ++i) {
                    const int word = 4 * group + i;
                    codes[i] = bit_field(nibbles[word % 16], word / 16 * 4, 4) |
                               bit_field(upper[word % 8], word / 8 * 2, 2, 4);
                }
                sink.group(8 * half + group, codes, signed_byte(scales[2 * half + group / 4], group % 4));
            }
        }
        sink.finish({low_f16_to_floats(shift_right(rows.read_word(194, 3), 16)), splat(0), {}});
    }
};

// An f16 scale, the upper two bits of the 8 groups' scales, their nibbles, and 32 indices for each group.
struct Iq4Xs : Format<Bytes256, PlainRows, 136, byte_offset> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints head[4];
        rows.read_words<4>(0, head);
        Ints upper = shift_right(head[0], 12);
        Ints nibbles = head[1];
        GGML_PAGED_NO_UNROLL
        for (size_t group = 0; group < 8; ++group) {
            Ints codes[8];
            read_indices<offset>(rows, 8 + 16 * group, codes, iq4_values);
            sink.group(group, codes, add_ints((nibbles & splat_int(0x0f)) | (upper & splat_int(0x30)), splat_int(-32)));
            nibbles = shift_right(nibbles, 4);
            upper = shift_right(upper, 2);
        }
        sink.finish({low_f16_to_floats(head[0]), splat(0), {}});
    }
};

} // namespace ggml_paged::GGML_PAGED_ISA
