// Integer vector operations for 8-bit matmuls, on AVX2. This header documents them for every instruction set.
//
// A lane has 32 bits. It holds one integer, two 16-bit halves or four bytes. A quarter is four lanes, or 128 bits.
#pragma once

#include "cpp/simd/avx2.h"
#include "cpp/simd/int8/sse.h"

#include <type_traits>

namespace ggml_paged::avx2 {

using Ints = __m256i;

// With VNNI, add_byte_dots and add_half_dots are one instruction each.
constexpr bool has_vnni = false;

inline Ints from_quarters(__m128i low, __m128i high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
}

// Pins `x` in a register. The compiler might otherwise reorder a chain of additions, and run out of registers.
// `Element` must be that of the instruction which gives `x`, or GCC copies it to another register each time.
template <typename Element = int64_t>
GGML_PAGED_INLINE Ints in_register(Ints x) {
#if GGML_PAGED_GNU && defined(__AVX2__) // SIMDe's emulation has no such registers.
    const auto pinned = [](auto elements) {
        GGML_PAGED_PIN(elements, "+x");
        return reinterpret_cast<Ints>(elements);
    };
    if constexpr (sizeof(Element) == 2) {
        x = pinned(reinterpret_cast<__v16hi>(x));
    } else if constexpr (std::is_floating_point_v<Element>) {
        x = pinned(reinterpret_cast<Vec>(x));
    } else if constexpr (sizeof(Element) == 4) {
        x = pinned(reinterpret_cast<__v8si>(x));
    } else {
        x = pinned(x);
    }
#endif
    return x;
}

inline Ints splat_int(int32_t x) { return _mm256_set1_epi32(x); }
inline Ints splat_byte(int x) { return _mm256_set1_epi8(static_cast<char>(x)); }

// Repeats 16 bytes in every quarter.
inline Ints splat_quarter(const char * from) { return _mm256_broadcastsi128_si256(load_16_bytes(from)); }

// Returns word_of(lane) in each lane.
template <typename WordOf>
GGML_PAGED_INLINE Ints from_lanes(const WordOf & word_of) {
    return from_quarters(quarter_from_lanes(word_of, 0), quarter_from_lanes(word_of, 4));
}

// Returns `low` in the first four of every eight lanes, and `high` in the others.
inline Ints splat_by_fours(int32_t low, int32_t high) {
    return _mm256_setr_epi32(low, low, low, low, high, high, high, high);
}

inline Ints bits_of(Vec x) { return _mm256_castps_si256(x); }
inline Vec from_bits(Ints x) { return _mm256_castsi256_ps(x); }
inline Vec to_floats(Ints x) { return _mm256_cvtepi32_ps(x); }

// Converts the f16 in the low half of each lane.
inline Vec low_f16_to_floats(Ints x) {
    const Ints low = x & splat_int(0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

// Converts the f16 in both halves of each lane.
inline void f16_pairs_to_floats(Ints x, Vec & low, Vec & high) {
    constexpr char low_then_high[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const Ints sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(x, splat_quarter(low_then_high)), 0xd8);
    low = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    high = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}

inline Ints add_ints(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
inline Ints add_halves(Ints a, Ints b) { return _mm256_add_epi16(a, b); }
inline Ints max_ints(Ints a, Ints b) { return _mm256_max_epi32(a, b); }
inline Ints shift_left(Ints x, int bits) { return _mm256_slli_epi32(x, bits); }
inline Ints shift_left(Ints x, Ints bits) { return _mm256_sllv_epi32(x, bits); }
inline Ints shift_right(Ints x, int bits) { return _mm256_srli_epi32(x, bits); }
inline Ints shift_right_signed(Ints x, int bits) { return _mm256_srai_epi32(x, bits); }

// Returns the low halves of `low`'s lanes, with the high halves of `high`'s.
inline Ints blend_halves(Ints low, Ints high) { return _mm256_blend_epi16(low, high, 0xaa); }

// Looks each byte of `indices` up in its own quarter of `table`. A negative index gives zero.
inline Ints look_up(Ints table, Ints indices) { return _mm256_shuffle_epi8(table, indices); }

// These interleave the bytes, the lanes, or the pairs of lanes, of the low or high half of each quarter.
inline Ints zip_low_bytes(Ints a, Ints b) { return _mm256_unpacklo_epi8(a, b); }
inline Ints zip_high_bytes(Ints a, Ints b) { return _mm256_unpackhi_epi8(a, b); }
inline Ints zip_low(Ints a, Ints b) { return _mm256_unpacklo_epi32(a, b); }
inline Ints zip_high(Ints a, Ints b) { return _mm256_unpackhi_epi32(a, b); }
inline Ints zip_low_pairs(Ints a, Ints b) { return _mm256_unpacklo_epi64(a, b); }
inline Ints zip_high_pairs(Ints a, Ints b) { return _mm256_unpackhi_epi64(a, b); }

// Multiplies unsigned bytes by signed bytes, and adds each two neighbours into a half. The sum must fit.
inline Ints byte_pair_dots(Ints codes, Ints x) { return _mm256_maddubs_epi16(codes, x); }

// Multiplies signed halves, and adds the two of each lane.
inline Ints half_dots(Ints a, Ints b) { return _mm256_madd_epi16(a, b); }
inline Ints add_half_dots(Ints sums, Ints a, Ints b) { return add_ints(sums, half_dots(a, b)); }

// Adds the products of each lane's four bytes to `sums`. The bytes of `codes` are unsigned. With VNNI a lane has one
// sum. Without, each half has its own, and the sum of two products must fit in it.
inline Ints add_byte_dots(Ints sums, Ints codes, Ints x) { return add_halves(sums, byte_pair_dots(codes, x)); }

// Works as add_byte_dots does, but for signed `codes` and into one sum for each lane. No byte of `x` may be -128.
inline Ints add_signed_byte_dots(Ints sums, Ints codes, Ints x) {
    return add_half_dots(sums, byte_pair_dots(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)),
                         _mm256_set1_epi16(1));
}

// Loads 16 bytes for each quarter, `stride` bytes apart.
inline Ints load_quarters(const char * from, size_t stride) {
    return from_quarters(load_16_bytes(from), load_16_bytes(from + stride));
}

// Loads 32 bytes for each quarter: the first 16 into `low`, and the others into `high`.
inline void load_quarters(const char * from, size_t stride, Ints & low, Ints & high) {
    low = load_quarters(from, stride);
    high = load_quarters(from + 16, stride);
}

// The remaining loads serve weights that are interleaved by eight rows. The data of each eight lanes lie `stride`
// bytes after those of the eight before.

// Loads 8 bytes for each lane. The first four go to `low`, and the others to `high`.
inline void load_interleaved(const char * from, size_t /*stride*/, Ints & low, Ints & high) {
    const Vec a = from_bits(load_quarters(from, 32));
    const Vec b = from_bits(load_quarters(from + 16, 32));
    low = bits_of(_mm256_shuffle_ps(a, b, 0x88));
    high = bits_of(_mm256_shuffle_ps(a, b, 0xdd));
}

inline Vec load_interleaved_f16(const char * from, size_t /*stride*/) { return load_f16(from); }

inline Ints load_interleaved_halves(const char * from, size_t /*stride*/) {
    return _mm256_cvtepu16_epi32(load_16_bytes(from));
}

inline Ints load_interleaved_bytes(const char * from, size_t /*stride*/) {
    return _mm256_cvtepu8_epi32(load_8_bytes(from));
}

// Loads 16 bytes for each eight lanes, and repeats them in both quarters.
inline Ints splat_interleaved(const char * from, size_t /*stride*/) { return splat_quarter(from); }

// Multiplies 32 floats by `factor`, rounds them to the nearest, and stores them as bytes.
inline void round_to_bytes(const float * from, Vec factor, int8_t * to) {
    const auto part = [&](int first) { return _mm256_cvtps_epi32(load(from + first) * factor); };
    const Ints bytes = _mm256_packs_epi16(_mm256_packs_epi32(part(0), part(8)), _mm256_packs_epi32(part(16), part(24)));
    _mm256_storeu_si256(reinterpret_cast<Ints *>(to),
                        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

} // namespace ggml_paged::avx2
