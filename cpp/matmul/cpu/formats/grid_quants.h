// The IQ1, IQ2 and IQ3 types, which store 4 or 8 weights as one index into a grid. See format.h and grids.h.
//
// Each lane's entry is loaded by itself, because a gather instruction is slower on AMD processors and on many of
// Intel's.
#pragma once

#include "cpp/matmul/cpu/formats/format.h"
#include "cpp/matmul/cpu/grids.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Moves the four fields of `bits` bits at the bottom of each lane to its four bytes.
template <int bits>
GGML_PAGED_INLINE Ints spread_fields(Ints x) {
    constexpr int two = (1 << 2 * bits) - 1;
    constexpr int one = ((1 << bits) - 1) * 0x10001;
    const Ints halves = (x & splat_int(two)) | (shift_left(x, 16 - 2 * bits) & splat_int(two << 16));
    return (halves & splat_int(one)) | (shift_left(halves, 8 - bits) & splat_int(one << 8));
}

// Completes each byte of 7 signs with an eighth, which makes the number of negative ones even.
GGML_PAGED_INLINE Ints with_parity(Ints signs) {
    constexpr char odd[16] = {0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0};
    return signs | look_up(splat_quarter(odd), bit_field(signs ^ shift_right(signs, 4), 0, 4));
}

// A block's indices, in sets of four for each lane. They lie in memory, where a scalar load reaches them fastest.
template <typename Index, size_t sets>
class GridIndices {
public:
    GGML_PAGED_INLINE void set(size_t set, Ints bytes) { std::memcpy(indices_[set], &bytes, sizeof(bytes)); }

    GGML_PAGED_INLINE void set(size_t set, Ints low_bytes, Ints high_bytes) {
        set_zipped(set, zip_low_bytes(low_bytes, high_bytes), zip_high_bytes(low_bytes, high_bytes));
    }

    GGML_PAGED_INLINE void set_halves(size_t set, Ints first_two, Ints last_two) {
        set_zipped(set, zip_low(first_two, last_two), zip_high(first_two, last_two));
    }

    // Returns each lane's entry for index `i` of a set.
    GGML_PAGED_INLINE Ints entries(const uint32_t * grid, size_t set, int i) const {
        return from_lanes([&](int lane) {
            const int zipped = lane / 2 % 2 * lanes / 2 + lane / 4 * 2 + lane % 2;
            return grid[indices_[set][4 * (sizeof(Index) == 1 ? lane : zipped) + i]];
        });
    }

private:
    // `low` has the indices of the first two lanes of each quarter, and `high` those of the other two.
    GGML_PAGED_INLINE void set_zipped(size_t set, Ints low, Ints high) {
        std::memcpy(indices_[set], &low, sizeof(low));
        std::memcpy(indices_[set] + size_t{2} * lanes, &high, sizeof(high));
    }

    alignas(Ints) Index indices_[sets][4 * lanes];
};

// The fields of a block, in the form that all these types share. A part is 32 values.
template <typename Index, size_t entry_values>
struct GridBlock {
    static constexpr size_t part_sets = 8 / entry_values;

    GridIndices<Index, 8 * part_sets> indices;
    Ints signs[8];  // Each byte has the signs of 8 of the part's values.
    Ints scales[8]; // A group's scale is 2 n + 1, where n is a nibble here. The part's first group has the lowest.
    Vec scale;
};

// F::read(rows, block) fills in a Block, F::grid is its member of Grids, and F::values its table of codes.
template <typename F, typename S, size_t block_bytes, int offset, typename Index, size_t entry_values>
// NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): a format is never constructed
struct GridFormat : Format<S, PlainRows, block_bytes, offset> {
    using Block = GridBlock<Index, entry_values>;

    // Returns 8 in each nibble whose value is negative, for values 8 i to 8 i + 7 of a part.
    static GGML_PAGED_INLINE Ints sign_nibbles(Ints signs, int i) {
        const Ints own_bit = repeat_byte(signs, i) & splat_int(static_cast<int32_t>(0x88442211));
        return add_ints(own_bit, splat_int(0x00446677)) & splat_byte(0x88); // A bit that is set carries into bit 3.
    }

    template <typename Sink>
    static GGML_PAGED_INLINE void unpack(const PlainRows & rows, Sink & sink) {
        const uint32_t * grid = grids().*F::grid;
        const Ints table = table_of<offset>(F::values);
        Block block; // NOLINT(cppcoreguidelines-pro-type-member-init)
        F::read(rows, block);
        GGML_PAGED_NO_UNROLL
        for (size_t part = 0; part < 8; ++part) {
            const auto nibbles = [&](int i) {
                return levels(block, grid, part, i) | F::sign_nibbles(block.signs[part], i);
            };
            const auto decode = [&](Ints both, Ints & low, Ints & high) {
                low = look_up(table, bit_field(both, 0, 4));
                high = look_up(table, bit_field(both, 4, 4));
            };
            const auto scale = [&](int group) {
                return (shift_right(shift_left(block.scales[part], 1), 4 * group) & splat_int(0x1e)) | splat_int(1);
            };
            Ints codes[S::steps];
            if constexpr (S::pairs_groups) {
                GGML_PAGED_UNROLL
                for (int step = 0; step < 8; step += 4) {
                    Ints paired[2];
                    pair_halves(nibbles(step / 4), nibbles(2 + step / 4), paired);
                    decode(paired[0], codes[step], codes[step + 2]);
                    decode(paired[1], codes[step + 1], codes[step + 3]);
                }
                sink.group(part, codes, scale(0) | shift_left(scale(1), 16));
            } else {
                constexpr int groups = 32 / S::group_values;
                GGML_PAGED_UNROLL
                for (int group = 0; group < groups; ++group) {
                    GGML_PAGED_UNROLL
                    for (int step = 0; step < S::steps; step += 2) {
                        decode(nibbles((group * S::steps + step) / 2), codes[step], codes[step + 1]);
                    }
                    sink.group(part * groups + group, codes, scale(group));
                }
            }
        }
        sink.finish({block.scale, splat(0), {}});
    }

private:
    // Returns the levels of values 8 i to 8 i + 7 of a part.
    static GGML_PAGED_INLINE Ints levels(const Block & block, const uint32_t * grid, size_t part, int i) {
        if constexpr (entry_values == 8) {
            return block.indices.entries(grid, part, i);
        } else {
            const size_t set = 2 * part + i / 2;
            return block.indices.entries(grid, set, i % 2 * 2) |
                   shift_left(block.indices.entries(grid, set, i % 2 * 2 + 1), 4);
        }
    }
};

// In the IQ1 types, the 8 values of an entry have one sign, and its byte of `signs` is 0 or 0x88.
template <typename F, typename S, size_t block_bytes>
// NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility)
struct Iq1Format : GridFormat<F, S, block_bytes, 9, uint16_t, 8> {
    static constexpr auto grid = &Grids::iq1;
    static constexpr auto & values = iq1_values;

    static GGML_PAGED_INLINE Ints sign_nibbles(Ints signs, int i) { return repeat_byte(signs, i); }
};

// An f16 scale; the low bytes of 32 indices; and for each part 16 bits: 3 more for each index, a scale of 3, and a
// sign.
struct Iq1S : Iq1Format<Iq1S, Small256In32s, 50> {
    static GGML_PAGED_INLINE void read(const Rows & rows, Block & block) {
        Ints low_bytes[8];
        Ints words[4];
        rows.read_words<8>(2, low_bytes);
        rows.read_words<4>(34, words);
        GGML_PAGED_UNROLL
        for (int part = 0; part < 8; ++part) {
            const Ints half = shift_right(words[part / 2], part % 2 * 16);
            block.indices.set(part, low_bytes[part], spread_fields<3>(half));
            block.signs[part] = shift_right_signed(shift_left(half, 16), 31) & splat_byte(0x88);
            block.scales[part] = shift_right(half, 12) & splat_int(7);
        }
        block.scale = rows.read_f16(0) * splat(0.125F);
    }
};

// The low bytes of 32 indices; a nibble for each, with 3 more bits and a sign; and four times 16 bits, which each have
// four scales of 3 bits and a nibble of the f16 scale.
struct Iq1M : Iq1Format<Iq1M, Small256InPairs, 56> {
    static GGML_PAGED_INLINE void read(const Rows & rows, Block & block) {
        Ints low_bytes[8];
        Ints words[4];
        Ints tail[4];
        rows.read_words<8>(0, low_bytes);
        rows.read_words<4>(32, words);
        rows.read_words<4>(40, tail);
        GGML_PAGED_UNROLL
        for (int part = 0; part < 8; ++part) {
            const Ints nibbles = spread_fields<4>(shift_right(words[part / 2], part % 2 * 16));
            const Ints signs = nibbles & splat_byte(8);
            const Ints scales = shift_right(tail[2 + part / 4], part / 2 % 2 * 16 + part % 2 * 6);
            block.indices.set(part, low_bytes[part], nibbles ^ signs);
            block.signs[part] = signs | shift_left(signs, 4);
            block.scales[part] = (scales & splat_int(7)) | (shift_left(scales, 1) & splat_int(0x70));
        }
        const auto byte_of = [](Ints word) {
            return (shift_right(word, 12) & splat_int(0x0f)) | (shift_right(word, 24) & splat_int(0xf0));
        };
        block.scale = low_f16_to_floats(byte_of(tail[2]) | shift_left(byte_of(tail[3]), 8)) * splat(0.125F);
    }
};

// Reads a part's word of four times 7 signs and a scale of 4 bits.
template <typename Block>
GGML_PAGED_INLINE void set_signs_and_scale(Block & block, size_t part, Ints word) {
    block.signs[part] = with_parity(spread_fields<7>(word));
    block.scales[part] = shift_right(word, 28);
}

// An f16 scale, and for each part four indices and a word of signs and a scale.
struct Iq2Xxs : GridFormat<Iq2Xxs, SevenBits256In32s, 66, 43, uint8_t, 8> {
    static constexpr auto grid = &Grids::iq2_xxs;
    static constexpr auto & values = iq2_values;

    static GGML_PAGED_INLINE void read(const Rows & rows, Block & block) {
        GGML_PAGED_NO_UNROLL
        for (size_t part = 0; part < 8; part += 2) {
            Ints words[4];
            rows.read_words<4>(2 + 8 * part, words);
            GGML_PAGED_UNROLL
            for (size_t i = 0; i < 2; ++i) {
                block.indices.set(part + i, words[2 * i]);
                set_signs_and_scale(block, part + i, words[2 * i + 1]);
            }
        }
        block.scale = rows.read_f16(0) * splat(0.125F);
    }
};

// An f16 scale; 32 times an index of 9 bits and 7 signs; and a nibble for each group's scale.
struct Iq2Xs : GridFormat<Iq2Xs, SevenBits256, 74, 43, uint16_t, 8> {
    static constexpr auto grid = &Grids::iq2_xs;
    static constexpr auto & values = iq2_values;

    static GGML_PAGED_INLINE void read(const Rows & rows, Block & block) {
        Ints tail[4];
        rows.read_words<4>(58, tail);
        GGML_PAGED_UNROLL
        for (int part = 0; part < 8; part += 2) {
            Ints words[4];
            rows.read_words<4>(2 + 8 * part, words);
            GGML_PAGED_UNROLL
            for (int i = 0; i < 2; ++i) {
                constexpr char in_order[16] = {0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15};
                const Ints first = words[2 * i];
                const Ints second = words[2 * i + 1];
                const Ints signs =
                    (shift_right(first, 9) & splat_int(0x007f007f)) | (shift_right(second, 1) & splat_int(0x7f007f00));
                block.indices.set_halves(part + i, first & splat_int(0x01ff01ff), second & splat_int(0x01ff01ff));
                block.signs[part + i] = with_parity(look_up(signs, splat_quarter(in_order)));
                block.scales[part + i] = shift_right(tail[2 + part / 4], (part + i) % 4 * 8);
            }
        }
        block.scale = rows.read_f16(0) * splat(0.125F);
    }
};

// An f16 scale; the low bytes of 32 indices; 256 signs; 2 more bits for each index; and a nibble for each group's
// scale.
struct Iq2S : GridFormat<Iq2S, SevenBits256, 82, 43, uint16_t, 8> {
    static constexpr auto grid = &Grids::iq2_s;
    static constexpr auto & values = iq2_values;

    static GGML_PAGED_INLINE void read(const Rows & rows, Block & block) {
        Ints low_bytes[8];
        Ints tail[4];
        rows.read_words<8>(34, block.signs);
        rows.read_words<8>(2, low_bytes);
        rows.read_words<4>(66, tail);
        GGML_PAGED_UNROLL
        for (int part = 0; part < 8; ++part) {
            block.indices.set(part, low_bytes[part], spread_fields<2>(shift_right(tail[part / 4], part % 4 * 8)));
            block.scales[part] = shift_right(tail[2 + part / 4], part % 4 * 8);
        }
        block.scale = rows.read_f16(0) * splat(0.125F);
    }
};

// An f16 scale, 64 indices, and for each part a word of signs and a scale.
struct Iq3Xxs : GridFormat<Iq3Xxs, SixBits256In32s, 98, 31, uint8_t, 4> {
    static constexpr auto grid = &Grids::iq3_xxs;
    static constexpr auto & values = iq3_xxs_values;

    static GGML_PAGED_INLINE void read(const Rows & rows, Block & block) {
        GGML_PAGED_NO_UNROLL
        for (size_t part = 0; part < 8; part += 4) {
            Ints words[8];
            rows.read_words<8>(2 + 8 * part, words);
            GGML_PAGED_UNROLL
            for (size_t i = 0; i < 8; ++i) {
                block.indices.set(2 * part + i, words[i]);
            }
            rows.read_words<4>(66 + 4 * part, words);
            GGML_PAGED_UNROLL
            for (size_t i = 0; i < 4; ++i) {
                set_signs_and_scale(block, part + i, words[i]);
            }
        }
        block.scale = rows.read_f16(0) * splat(0.5F);
    }
};

// An f16 scale; the low bytes of 64 indices; their ninth bits; 256 signs; and a nibble for each group's scale.
struct Iq3S : GridFormat<Iq3S, Small256In32s, 110, 15, uint16_t, 4> {
    static constexpr auto grid = &Grids::iq3_s;
    static constexpr auto & values = iq3_s_values;

    static GGML_PAGED_INLINE void read(const Rows & rows, Block & block) {
        Ints ninth_bits[4];
        rows.read_words<4>(66, ninth_bits);
        GGML_PAGED_NO_UNROLL
        for (size_t half = 0; half < 2; ++half) {
            Ints low_bytes[8];
            rows.read_words<8>(2 + 32 * half, low_bytes);
            GGML_PAGED_UNROLL
            for (int i = 0; i < 8; ++i) {
                block.indices.set(8 * half + i, low_bytes[i], spread_nibble<0>(ninth_bits[half], i));
            }
        }
        rows.read_words<8>(74, block.signs);
        const Ints scales = rows.read_word(94, 3);
        GGML_PAGED_UNROLL
        for (int part = 0; part < 8; ++part) {
            block.scales[part] = shift_right(scales, 4 * part);
        }
        block.scale = rows.read_f16(0);
    }
};

} // namespace ggml_paged::GGML_PAGED_ISA
