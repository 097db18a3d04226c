// The operations on 16 or 32 bytes, or on one float, that all x86 instruction sets share. avx2.h explains the terms.
#pragma once

#include "cpp/simd/x86.h"

#include <cstddef>
#include <cstdint>

namespace ggml_paged::GGML_PAGED_ISA {

// Returns word_of(first) to word_of(first + 3) in the four lanes.
template <typename WordOf>
GGML_PAGED_INLINE __m128i quarter_from_lanes(const WordOf & word_of, int first) {
    const auto word = [&](int lane) { return static_cast<int32_t>(word_of(first + lane)); };
    const __m128i two = _mm_insert_epi32(_mm_cvtsi32_si128(word(0)), word(1), 1);
    return _mm_insert_epi32(_mm_insert_epi32(two, word(2), 2), word(3), 3);
}

// Transposes 16 bytes, as a matrix of 4 x 4.
inline void transpose_bytes(int8_t * x) {
    auto * at = reinterpret_cast<__m128i *>(x);
    const __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    _mm_storeu_si128(at, _mm_shuffle_epi8(_mm_loadu_si128(at), order));
}

// Interleaves 16 bytes with the next 16, two at a time.
inline void interleave_halves(int8_t * x) {
    auto * at = reinterpret_cast<__m128i *>(x);
    const __m128i first = _mm_loadu_si128(at);
    const __m128i second = _mm_loadu_si128(at + 1);
    _mm_storeu_si128(at, _mm_unpacklo_epi16(first, second));
    _mm_storeu_si128(at + 1, _mm_unpackhi_epi16(first, second));
}

struct HalfSums {
    int32_t low;
    int32_t high;

    int32_t total() const { return low + high; }
};

// Sums the signed bytes, or their magnitudes, that lie in the low halves of the lanes, and separately those in the high
// halves.
template <int count, bool magnitudes = false>
HalfSums half_sums_of(const int8_t * x) {
    __m128i sums = _mm_setzero_si128();
    for (int i = 0; i < count; i += 16) {
        const auto * from = reinterpret_cast<const __m128i *>(x + i);
        const __m128i bytes = count == 8 ? _mm_loadl_epi64(from) : _mm_loadu_si128(from);
        sums = _mm_add_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8(1), magnitudes ? _mm_abs_epi8(bytes) : bytes));
    }
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
    const int32_t both = _mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1)));
    return {static_cast<int16_t>(both), both >> 16};
}

// Widens 32 signed bytes to 16 bits, and stores each 16 as the 8 even ones and then the 8 odd ones. Returns
// -(x[0] x[1] + x[2] x[3] + ...), the term that Winograd's inner product subtracts.
inline int32_t widen_group(const int8_t * x, int8_t * to) {
    __m128i sums = _mm_setzero_si128();
    for (size_t i = 0; i < 32; i += 16) {
        const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i *>(x + i));
        const __m128i even = _mm_maddubs_epi16(_mm_set1_epi16(1), bytes);
        const __m128i odd = _mm_srai_epi16(bytes, 8);
        _mm_storeu_si128(reinterpret_cast<__m128i *>(to + 2 * i), even);
        _mm_storeu_si128(reinterpret_cast<__m128i *>(to + 2 * i + 16), odd);
        sums = _mm_sub_epi32(sums, _mm_madd_epi16(even, odd));
    }
    sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0xb1)));
}

inline float rounded_to_f16(float x) {
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtps_ph(_mm_set1_ps(x), _MM_FROUND_TO_NEAREST_INT)));
}

} // namespace ggml_paged::GGML_PAGED_ISA
