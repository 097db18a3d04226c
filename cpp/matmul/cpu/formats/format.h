// The headers of this folder unpack ggml's types of weights. Each type is a struct that derives from Format. Its
// unpack(rows, sink) reads one block of each row, and then calls, for each block of its Scheme:
//
//     sink.group(index, codes[steps], scale)    for each group. The scale is a Vec in a block of 32, and else Ints.
//     sink.finish(BlockScales)
//
// It reads nothing outside the block. The comment above each struct lists the fields of ggml's block, in order.
#pragma once

#include "cpp/matmul/cpu/rows.h"
#include "cpp/matmul/cpu/scheme.h"

namespace ggml_paged::GGML_PAGED_ISA {

// A block of `block_bytes` in the layout R holds `scheme_blocks` blocks of the Scheme S. Its unpacked codes are larger
// than the true ones by `code_offset`.
template <typename S, typename R, size_t block_bytes, int code_offset, size_t scheme_blocks = 1>
struct Format {
    using Scheme = S;
    using Rows = R;
    static constexpr size_t bytes = block_bytes;
    static constexpr size_t blocks = scheme_blocks;
    static constexpr int offset = code_offset;
    static constexpr auto convert = quantise<S, offset>;
};

// A weight of a block of 256 is scale * (its group's scale) * code - min_scale * (its group's min). A weight of a block
// of 32 is (its group's scale) * code + min_scale.
struct BlockScales {
    Vec scale;
    Vec min_scale;
    Ints mins[8]; // Each 16-bit half of a lane holds the min of one group.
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

// Copies byte `index` of each lane to all four of its bytes.
GGML_PAGED_INLINE Ints repeat_byte(Ints x, int index) {
    constexpr char own_lane[16] = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
    return look_up(x, splat_quarter(own_lane) | splat_byte(index));
}

// Moves two bytes of each lane, the first two or the last two, to its 16-bit halves.
GGML_PAGED_INLINE Ints widen_pair(Ints x, int pair) {
    constexpr char first_pair[16] = {0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1};
    return look_up(x, splat_quarter(first_pair) | splat_byte(2 * pair));
}

// Moves the four bits of each lane's nibble `index` to bit `to` of its four bytes.
template <int to>
GGML_PAGED_INLINE Ints spread_nibble(Ints x, int index) {
    constexpr char set_unless_zero[16] = {0, 1 << to, 1 << to, 0, 1 << to, 0, 0, 0, 1 << to};
    const Ints copies = repeat_byte(shift_right(x, index % 2 * 4), index / 2);
    return look_up(splat_quarter(set_unless_zero), copies & splat_int(0x08040201));
}

// Gives paired[0] the low halves of `first` and `second`, and paired[1] their high halves.
GGML_PAGED_INLINE void pair_halves(Ints first, Ints second, Ints * paired) {
    paired[0] = blend_halves(first, shift_left(second, 16));
    paired[1] = blend_halves(shift_right(first, 16), second);
}

// Returns a table for look_up, of `values` plus `offset`.
template <int offset>
GGML_PAGED_INLINE Ints table_of(const int8_t (&values)[16]) {
    char bytes[16];
    GGML_PAGED_UNROLL
    for (int i = 0; i < 16; ++i) {
        bytes[i] = static_cast<char>(values[i] + offset);
    }
    return splat_quarter(bytes);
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
    const Ints table = table_of<offset>(values);
    read_nibbles(rows, at, codes, [&](Ints nibbles) { return look_up(table, nibbles); });
}

constexpr int8_t iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// Multiplies the 8-bit codes of format F in 16 bits (Codes::wide_bytes).
template <typename F>
struct Widened : F {
    using Scheme = GGML_PAGED_ISA::Scheme<F::Scheme::block_values, 32, Codes::wide_bytes>;
    static constexpr auto convert = quantise<Scheme, 0>;
};

} // namespace ggml_paged::GGML_PAGED_ISA
