// Unpacks ggml's types of weights. Each struct here gives its Scheme, its layout (Rows), the `bytes` of a block and the
// `offset` that its unpacked codes carry. Its unpack(rows, sink) reads one block of each row, and then calls:
//
//     sink.group(index, codes[steps], scale)    for each group. The scale is a Vec in a block of 32, and else Ints.
//     sink.finish(BlockScales)                  after a block of 256.
//
// The comment above each struct lists the fields of ggml's block, in order.
#pragma once

#include "cpp/matmul/cpu/rows.h"
#include "cpp/matmul/cpu/scheme.h"

namespace ggml_paged::GGML_PAGED_ISA {

// A weight of a block of 256 is scale * (its group's scale) * code - min_scale * (its group's min).
struct BlockScales {
    Vec scale;
    Vec min_scale;
    Ints mins[4]; // Each 16-bit half of a lane holds the min of one group.
};

// Takes `count` bits from bit `from` of each byte, and moves them to bit `to`.
GGML_PAGED_INLINE Ints bit_field(Ints bytes, int from, int count, int to = 0) {
    const Ints moved = from == to ? bytes : from > to ? shift_right(bytes, from - to) : shift_left(bytes, to - from);
    return moved & splat_byte(((1 << count) - 1) << to);
}

// Returns byte `index` of each lane.
GGML_PAGED_INLINE Ints unsigned_byte(Ints x, int index) {
    return shift_right(x, 8 * index) & splat_int(0xff);
}
GGML_PAGED_INLINE Ints signed_byte(Ints x, int index) {
    return shift_right_signed(shift_left(x, 24 - 8 * index), 24);
}

// Reads 16 bytes that hold 32 codes: the first 16 in the low nibbles, and the others in the high nibbles.
template <typename Rows, typename Decode>
GGML_PAGED_INLINE void read_nibbles(const Rows & rows, size_t offset, Ints * codes, const Decode & decode) {
    Ints words[4];
    rows.template read_words<4>(offset, words);
    GGML_PAGED_UNROLL
    for (int i = 0; i < 8; ++i) {
        codes[i] = decode(bit_field(words[i % 4], i / 4 * 4, 4));
    }
}

// Reads 32 nibbles that are indices into `values`. The codes are those values plus `offset`.
template <int offset, typename Rows>
GGML_PAGED_INLINE void read_indices(const Rows & rows, size_t at, Ints * codes, const int8_t (&values)[16]) {
    char bytes[16];
    GGML_PAGED_UNROLL
    for (int i = 0; i < 16; ++i) {
        bytes[i] = static_cast<char>(values[i] + offset);
    }
    const Ints table = splat_quarter(bytes);
    read_nibbles(rows, at, codes, [&](Ints nibbles) { return look_up(table, nibbles); });
}

constexpr int8_t iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

template <typename S, typename R, size_t block_bytes, int code_offset>
struct Format {
    using Scheme = S;
    using Rows = R;
    static constexpr size_t bytes = block_bytes;
    static constexpr int offset = code_offset;
    static constexpr auto convert = quantise<S, offset>;
};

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
    }
};

// An f16 scale, the fifth bits of the 32 codes, and their nibbles.
struct Q50 : Format<Small32, PlainRows, 22, 16> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        Ints head[4];
        Ints codes[8];
        rows.read_words<4>(0, head);
        read_nibbles(rows, 6, codes, [](Ints nibbles) { return nibbles; });
        // Nibble i of the fifth bits belongs to step i. It is copied to each byte of the lane, which tests one bit.
        constexpr char own_lane[16] = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
        constexpr char sixteen_unless_zero[16] = {0, 16, 16, 0, 16, 0, 0, 0, 16};
        GGML_PAGED_UNROLL
        for (int i = 0; i < 8; ++i) {
            const int byte = 2 + i / 2;
            const Ints word = shift_right(head[byte / 4], i % 2 * 4);
            const Ints copies = look_up(word, splat_quarter(own_lane) | splat_byte(byte % 4));
            codes[i] = codes[i] | look_up(splat_quarter(sixteen_unless_zero), copies & splat_int(0x08040201));
        }
        sink.group(0, codes, low_f16_to_floats(head[0]));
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
    }
};

// An exponent e, and 32 floats of 4 bits. Their values are doubled to make integers, so the scale is 2^(e - 128).
template <typename Rows>
struct Mxfp4 : Format<Small32, Rows, 17, 12> {
    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const Rows & rows, Sink & sink) {
        constexpr int8_t values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
        Ints codes[8];
        read_indices<12>(rows, 1, codes, values);
        const Ints exponent = rows.read_byte(0);
        const Ints normal = shift_left(add_ints(exponent, splat_int(-1)), 23);
        const Ints subnormal = shift_left(splat_int(1 << 21), exponent) & splat_int(3 << 21);
        sink.group(0, codes, from_bits(max_ints(normal, subnormal)));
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
        constexpr char widened[2][16] = {{0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1},
                                         {2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1}};
        const auto pair = [&](int i) { return look_up(mins_[i / 2], splat_quarter(widened[i % 2])); };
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

// Multiplies the 8-bit codes of format F in 16 bits (Codes::wide_bytes).
template <typename F>
struct Widened : F {
    using Scheme = GGML_PAGED_ISA::Scheme<F::Scheme::block_values, 32, Codes::wide_bytes>;
    static constexpr auto convert = quantise<Scheme, 0>;
};

// 16 floats of 16 bits.
template <bool is_bf16>
struct HalfFloats {
    using Scheme = FloatScheme;
    using Rows = PlainRows;
    static constexpr size_t bytes = 32;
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
    }
};

} // namespace ggml_paged::GGML_PAGED_ISA
