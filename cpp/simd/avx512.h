// The vector operations of portable.h, on AVX-512 F and BW.
#pragma once

#include "cpp/simd/x86.h"

#include <cstdint>

namespace ggml_paged::avx512 {

using Vec = __m512;
constexpr int lanes = 16;
constexpr int registers = 32;

inline __m128i load_16_bytes(const char * from) { return _mm_loadu_si128(reinterpret_cast<const __m128i *>(from)); }
inline __m256i load_32_bytes(const char * from) { return _mm256_loadu_si256(reinterpret_cast<const __m256i *>(from)); }
inline __m512i joined(__m256i low, __m256i high) { return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1); }

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec splat_f16(uint16_t x) { return _mm512_cvtph_ps(_mm256_set1_epi16(static_cast<int16_t>(x))); }
inline Vec load(const float * from) { return _mm512_loadu_ps(from); }
inline Vec load_f16(const char * from) { return _mm512_cvtph_ps(load_32_bytes(from)); }

inline Vec load_bf16(const char * from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_32_bytes(from)), 16));
}

inline Vec load_int8(const char * from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_16_bytes(from))); }

// The permutation looks up the lowest four bits of each lane.
inline Vec load_int4(const char * from, bool high) {
    const __m512i bytes = _mm512_cvtepu8_epi32(load_16_bytes(from));
    static constexpr float values[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    return _mm512_permutexvar_ps(high ? _mm512_srli_epi32(bytes, 4) : bytes, load(values));
}

inline Vec in_register(Vec x) {
#ifdef __AVX512F__ // SIMDe's emulation has no such registers.
    GGML_PAGED_PIN(x, "+v");
#endif
    return x;
}

inline void store(float * to, Vec x) { _mm512_storeu_ps(to, x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }

inline Vec select_less(Vec a, Vec b, Vec x, Vec y) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), y, x);
}

inline Vec zero_where_less(Vec x, Vec a, Vec b) { return select_less(a, b, splat(0), x); }
inline Vec low_bits_to_exponent(Vec x) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23)); }

inline Vec swap_halves(Vec x) { return _mm512_shuffle_f32x4(x, x, 0x4e); }
inline Vec swap_quarters(Vec x) { return _mm512_shuffle_f32x4(x, x, 0xb1); }

inline Vec max_across(Vec x) {
    x = max(x, swap_halves(x));
    x = max(x, swap_quarters(x));
    x = max(x, _mm512_shuffle_ps(x, x, 0x4e));
    return max(x, _mm512_shuffle_ps(x, x, 0xb1));
}

constexpr int sum_order[lanes] = {0, 2, 1, 3, 8, 10, 9, 11, 4, 6, 5, 7, 12, 14, 13, 15};

inline void store_sums(Vec a, Vec b, Vec c, Vec d, float * ab, float * cd) {
    const Vec pairs_ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const Vec pairs_cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    const Vec quarters = _mm512_shuffle_ps(pairs_ab, pairs_cd, 0x44) + _mm512_shuffle_ps(pairs_ab, pairs_cd, 0xee);
    const Vec halves = quarters + swap_halves(quarters);
    const __m128 sums = _mm512_castps512_ps128(halves) + _mm512_extractf32x4_ps(halves, 1);
    _mm_storel_pi(reinterpret_cast<__m64 *>(ab), sums);
    _mm_storeh_pi(reinterpret_cast<__m64 *>(cd), sums);
}

struct Group {
    __m512i all;
};

inline Group load_int8_group(const char * from) { return {_mm512_cvtepi8_epi16(load_32_bytes(from))}; }

inline Group load_int4_group(const char * from) {
    const __m256i bytes = _mm256_cvtepu8_epi16(load_16_bytes(from));
    const __m512i halves = joined(_mm256_and_si256(bytes, _mm256_set1_epi16(15)), _mm256_srli_epi16(bytes, 4));
    return {_mm512_sub_epi16(halves, _mm512_set1_epi16(8))};
}

inline Group round_to_group(const float * from, Vec factor) {
    const auto half = [&](int first) {
        return _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(load(from + first) * factor));
    };
    return {joined(half(0), half(16))};
}

inline Vec dot(const Group & a, const Group & b) { return _mm512_cvtepi32_ps(_mm512_madd_epi16(a.all, b.all)); }

} // namespace ggml_paged::avx512
