// Reads one block of each of `lanes` rows of weights, transposed so that each row has a lane of its own. A word is four
// bytes of a row.
#pragma once

#include "cpp/simd/vector.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Transposes the 4 x 4 matrix that four vectors form in each of their 128-bit quarters.
GGML_PAGED_INLINE void transpose_quarters(Ints * v) {
    const Ints low_01 = zip_low(v[0], v[1]);
    const Ints high_01 = zip_high(v[0], v[1]);
    const Ints low_23 = zip_low(v[2], v[3]);
    const Ints high_23 = zip_high(v[2], v[3]);
    v[0] = zip_low_pairs(low_01, low_23);
    v[1] = zip_high_pairs(low_01, low_23);
    v[2] = zip_low_pairs(high_01, high_23);
    v[3] = zip_high_pairs(high_01, high_23);
}

// Rows as a GGUF file stores them, one after another.
class PlainRows {
public:
    static constexpr size_t interleave = 1;

    PlainRows(const char * block, size_t row_bytes) : block_(block), row_bytes_(row_bytes) {}

    // Reads 4 or 8 words, from `offset` bytes into the block.
    template <int count>
    GGML_PAGED_INLINE void read_words(size_t offset, Ints * words) const {
        GGML_PAGED_UNROLL
        for (size_t row = 0; row < 4; ++row) {
            const char * from = block_ + row * row_bytes_ + offset;
            if constexpr (count == 4) {
                words[row] = load_quarters(from, 4 * row_bytes_);
            } else {
                load_quarters(from, 4 * row_bytes_, words[row], words[4 + row]);
            }
        }
        GGML_PAGED_UNROLL
        for (int i = 0; i < count; i += 4) {
            transpose_quarters(words + i);
        }
    }

    // Reads one of the four words at `offset`.
    GGML_PAGED_INLINE Ints read_word(size_t offset, int index = 0) const {
        Ints words[4];
        read_words<4>(offset, words);
        return words[index];
    }

    // These read the field at `offset`, which must be at least 16 bytes from the end of the block.
    GGML_PAGED_INLINE Vec read_f16(size_t offset) const { return low_f16_to_floats(read_word(offset)); }
    GGML_PAGED_INLINE Ints read_byte(size_t offset) const { return read_word(offset) & splat_int(0xff); }

private:
    const char * block_;
    size_t row_bytes_;
};

// Rows as ggml repacks them on x86. The blocks of eight rows are stored together, so that each field lies at eight
// times its plain offset. The codes are interleaved 8 bytes at a time.
class RepackedRows {
public:
    static constexpr size_t interleave = 8;

    RepackedRows(const char * block, size_t row_bytes) : block_(block), stride_(interleave * row_bytes) {}

    template <int count>
    GGML_PAGED_INLINE void read_words(size_t offset, Ints * words) const {
        GGML_PAGED_UNROLL
        for (size_t i = 0; i < count; i += 2) {
            load_interleaved(block_ + (offset + 4 * i) * interleave, stride_, words[i], words[i + 1]);
        }
    }

    GGML_PAGED_INLINE Vec read_f16(size_t offset) const {
        return load_interleaved_f16(block_ + offset * interleave, stride_);
    }
    GGML_PAGED_INLINE Ints read_half(size_t offset) const {
        return load_interleaved_halves(block_ + offset * interleave, stride_);
    }
    GGML_PAGED_INLINE Ints read_byte(size_t offset) const {
        return load_interleaved_bytes(block_ + offset * interleave, stride_);
    }

    // Gives all eight rows the same 16 bytes, from `at` bytes into their joint block.
    GGML_PAGED_INLINE Ints read_shared(size_t at) const { return splat_interleaved(block_ + at, stride_); }

private:
    const char * block_;
    size_t stride_;
};

} // namespace ggml_paged::GGML_PAGED_ISA
