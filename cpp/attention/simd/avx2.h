// The vector operations of portable.h, on AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace ggml_paged::avx2 {

using Vec = __m256;
constexpr int lanes = 8;

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec load(const float * from) { return _mm256_loadu_ps(from); }
inline Vec load(const uint16_t * from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(from)));
}
inline void store(float * to, Vec x) { _mm256_storeu_ps(to, x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline bool any_greater(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0; }
inline Vec zero_where_less(Vec x, Vec a, Vec b) { return _mm256_andnot_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ), x); }
inline Vec low_bits_to_exponent(Vec x) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23)); }

inline void store_sums(Vec a, Vec b, Vec c, Vec d, float * ab, float * cd) {
    const Vec pairs_ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const Vec pairs_cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const Vec halves = _mm256_shuffle_ps(pairs_ab, pairs_cd, 0x44) + _mm256_shuffle_ps(pairs_ab, pairs_cd, 0xee);
    const __m128 sums = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
    _mm_storel_pi(reinterpret_cast<__m64 *>(ab), sums);
    _mm_storeh_pi(reinterpret_cast<__m64 *>(cd), sums);
}

} // namespace ggml_paged::avx2
