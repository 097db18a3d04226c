// The vector operations of portable.h, on AVX2 with FMA and F16C.
#pragma once

#include "cpp/simd/x86.h"

#include <cstdint>

namespace ggml_paged::avx2 {

using Vec = __m256;
constexpr int lanes = 8;
constexpr int registers = 16;

inline __m128i load_8_bytes(const char * from) { return _mm_loadl_epi64(reinterpret_cast<const __m128i *>(from)); }
inline __m128i load_16_bytes(const char * from) { return _mm_loadu_si128(reinterpret_cast<const __m128i *>(from)); }

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec splat_f16(uint16_t x) { return _mm256_cvtph_ps(_mm_set1_epi16(static_cast<int16_t>(x))); }
inline Vec load(const float * from) { return _mm256_loadu_ps(from); }
inline Vec load_f16(const char * from) { return _mm256_cvtph_ps(load_16_bytes(from)); }

inline Vec load_bf16(const char * from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(from)), 16));
}

inline Vec load_int8(const char * from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_8_bytes(from))); }

inline Vec load_int4(const char * from, bool high) {
    const __m256i bytes = _mm256_cvtepu8_epi32(load_8_bytes(from));
    const __m256i halves = high ? _mm256_srli_epi32(bytes, 4) : _mm256_and_si256(bytes, _mm256_set1_epi32(15));
    return _mm256_cvtepi32_ps(_mm256_sub_epi32(halves, _mm256_set1_epi32(8)));
}

inline Vec in_register(Vec x) {
#ifdef __AVX2__ // SIMDe's emulation has no such registers.
    GGML_PAGED_PIN(x, "+x");
#endif
    return x;
}

inline void store(float * to, Vec x) { _mm256_storeu_ps(to, x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec select_less(Vec a, Vec b, Vec x, Vec y) { return _mm256_blendv_ps(y, x, _mm256_cmp_ps(a, b, _CMP_LT_OQ)); }
inline Vec zero_where_less(Vec x, Vec a, Vec b) { return _mm256_andnot_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ), x); }
inline Vec low_bits_to_exponent(Vec x) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23)); }

inline Vec max_across(Vec x) {
    x = max(x, _mm256_permute2f128_ps(x, x, 1));
    x = max(x, _mm256_shuffle_ps(x, x, 0x4e));
    return max(x, _mm256_shuffle_ps(x, x, 0xb1));
}

constexpr int sum_order[lanes] = {0, 2, 1, 3, 4, 6, 5, 7};

inline void store_sums(Vec a, Vec b, Vec c, Vec d, float * ab, float * cd) {
    const Vec pairs_ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const Vec pairs_cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const Vec halves = _mm256_blend_ps(pairs_ab, pairs_cd, 0xcc) + _mm256_shuffle_ps(pairs_ab, pairs_cd, 0x4e);
    const __m128 sums = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
    _mm_storel_pi(reinterpret_cast<__m64 *>(ab), sums);
    _mm_storeh_pi(reinterpret_cast<__m64 *>(cd), sums);
}

struct Group {
    __m256i low;
    __m256i high;
};

inline Group load_int8_group(const char * from) {
    return {_mm256_cvtepi8_epi16(load_16_bytes(from)), _mm256_cvtepi8_epi16(load_16_bytes(from + 16))};
}

inline Group load_int4_group(const char * from) {
    const __m256i bytes = _mm256_cvtepu8_epi16(load_16_bytes(from));
    const __m256i eight = _mm256_set1_epi16(8);
    return {_mm256_sub_epi16(_mm256_and_si256(bytes, _mm256_set1_epi16(15)), eight),
            _mm256_sub_epi16(_mm256_srli_epi16(bytes, 4), eight)};
}

inline Group round_to_group(const float * from, Vec factor) {
    const auto rounded = [&](int first) { return _mm256_cvtps_epi32(load(from + first) * factor); };
    const auto half = [&](int first) {
        return _mm256_permute4x64_epi64(_mm256_packs_epi32(rounded(first), rounded(first + 8)), 0xd8);
    };
    return {half(0), half(16)};
}

inline Vec dot(const Group & a, const Group & b) {
    return _mm256_cvtepi32_ps(_mm256_add_epi32(_mm256_madd_epi16(a.low, b.low), _mm256_madd_epi16(a.high, b.high)));
}

} // namespace ggml_paged::avx2
