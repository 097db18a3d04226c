// The operations of int8/avx2.h, on AVX-512 F and BW.
#pragma once

#include "cpp/simd/avx512.h"
#include "cpp/simd/int8/sse.h"

#include <type_traits>

namespace ggml_paged::avx512 {

using Ints = __m512i;

constexpr bool has_vnni = false;

inline __m256i load_two_quarters(const char * from, size_t stride) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load_16_bytes(from)), load_16_bytes(from + stride), 1);
}

template <typename Element = int64_t>
GGML_PAGED_INLINE Ints in_register(Ints x) {
#if GGML_PAGED_GNU && defined(__AVX512F__) // SIMDe's emulation has no such registers.
    const auto pinned = [](auto elements) {
        GGML_PAGED_PIN(elements, "+v");
        return reinterpret_cast<Ints>(elements);
    };
    if constexpr (sizeof(Element) == 2) {
        x = pinned(reinterpret_cast<__v32hi>(x));
    } else if constexpr (std::is_floating_point_v<Element>) {
        x = pinned(reinterpret_cast<Vec>(x));
    } else if constexpr (sizeof(Element) == 4) {
        x = pinned(reinterpret_cast<__v16si>(x));
    } else {
        x = pinned(x);
    }
#endif
    return x;
}

inline Ints splat_int(int32_t x) { return _mm512_set1_epi32(x); }
inline Ints splat_byte(int x) { return _mm512_set1_epi8(static_cast<char>(x)); }
inline Ints splat_quarter(const char * from) { return _mm512_broadcast_i32x4(load_16_bytes(from)); }

template <typename WordOf>
GGML_PAGED_INLINE Ints from_lanes(const WordOf & word_of) {
    const auto half = [&](int first) {
        const __m256i low = _mm256_castsi128_si256(quarter_from_lanes(word_of, first));
        return _mm256_inserti128_si256(low, quarter_from_lanes(word_of, first + 4), 1);
    };
    return joined(half(0), half(8));
}

inline Ints splat_by_fours(int32_t low, int32_t high) {
    return _mm512_set_epi32(high, high, high, high, low, low, low, low, high, high, high, high, low, low, low, low);
}

inline Ints bits_of(Vec x) { return _mm512_castps_si512(x); }
inline Vec from_bits(Ints x) { return _mm512_castsi512_ps(x); }
inline Vec to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }
inline Vec low_f16_to_floats(Ints x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(x)); }

inline void f16_pairs_to_floats(Ints x, Vec & low, Vec & high) {
    low = low_f16_to_floats(x);
    high = low_f16_to_floats(_mm512_srli_epi32(x, 16));
}

inline Ints add_ints(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
inline Ints add_halves(Ints a, Ints b) { return _mm512_add_epi16(a, b); }
inline Ints max_ints(Ints a, Ints b) { return _mm512_max_epi32(a, b); }
inline Ints shift_left(Ints x, int bits) { return _mm512_slli_epi32(x, bits); }
inline Ints shift_left(Ints x, Ints bits) { return _mm512_sllv_epi32(x, bits); }
inline Ints shift_right(Ints x, int bits) { return _mm512_srli_epi32(x, bits); }
inline Ints shift_right_signed(Ints x, int bits) { return _mm512_srai_epi32(x, bits); }
inline Ints blend_halves(Ints low, Ints high) { return _mm512_mask_blend_epi16(0xaaaaaaaa, low, high); }
inline Ints look_up(Ints table, Ints indices) { return _mm512_shuffle_epi8(table, indices); }

inline Ints zip_low_bytes(Ints a, Ints b) { return _mm512_unpacklo_epi8(a, b); }
inline Ints zip_high_bytes(Ints a, Ints b) { return _mm512_unpackhi_epi8(a, b); }
inline Ints zip_low(Ints a, Ints b) { return _mm512_unpacklo_epi32(a, b); }
inline Ints zip_high(Ints a, Ints b) { return _mm512_unpackhi_epi32(a, b); }
inline Ints zip_low_pairs(Ints a, Ints b) { return _mm512_unpacklo_epi64(a, b); }
inline Ints zip_high_pairs(Ints a, Ints b) { return _mm512_unpackhi_epi64(a, b); }

inline Ints byte_pair_dots(Ints codes, Ints x) { return _mm512_maddubs_epi16(codes, x); }
inline Ints half_dots(Ints a, Ints b) { return _mm512_madd_epi16(a, b); }
inline Ints add_half_dots(Ints sums, Ints a, Ints b) { return add_ints(sums, half_dots(a, b)); }
inline Ints add_byte_dots(Ints sums, Ints codes, Ints x) { return add_halves(sums, byte_pair_dots(codes, x)); }

inline Ints add_signed_byte_dots(Ints sums, Ints codes, Ints x) {
    const Ints signed_x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), x);
    return add_half_dots(sums, byte_pair_dots(_mm512_abs_epi8(codes), signed_x), _mm512_set1_epi16(1));
}

inline Ints load_quarters(const char * from, size_t stride) {
    return joined(load_two_quarters(from, stride), load_two_quarters(from + 2 * stride, stride));
}

inline void load_quarters(const char * from, size_t stride, Ints & low, Ints & high) {
    const Ints a = joined(load_32_bytes(from), load_32_bytes(from + stride));
    const Ints b = joined(load_32_bytes(from + 2 * stride), load_32_bytes(from + 3 * stride));
    low = _mm512_shuffle_i32x4(a, b, 0x88);
    high = _mm512_shuffle_i32x4(a, b, 0xdd);
}

inline void load_interleaved(const char * from, size_t stride, Ints & low, Ints & high) {
    const Ints a = in_register(_mm512_loadu_si512(from));
    const Ints b = in_register(_mm512_loadu_si512(from + stride));
    low = _mm512_permutex2var_epi32(a, _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0), b);
    high = _mm512_permutex2var_epi32(a, _mm512_set_epi32(31, 29, 27, 25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1), b);
}

inline Vec load_interleaved_f16(const char * from, size_t stride) {
    return _mm512_cvtph_ps(load_two_quarters(from, stride));
}

inline Ints load_interleaved_halves(const char * from, size_t stride) {
    return _mm512_cvtepu16_epi32(load_two_quarters(from, stride));
}

inline Ints load_interleaved_bytes(const char * from, size_t stride) {
    const auto eight = [](const char * bytes) { return _mm_loadl_epi64(reinterpret_cast<const __m128i *>(bytes)); };
    return _mm512_cvtepu8_epi32(_mm_unpacklo_epi64(eight(from), eight(from + stride)));
}

inline Ints splat_interleaved(const char * from, size_t stride) {
    return _mm512_mask_broadcast_i32x4(splat_quarter(from), 0xff00, load_16_bytes(from + stride));
}

inline void round_to_bytes(const float * from, Vec factor, int8_t * to) {
    for (int first = 0; first < 32; first += lanes) {
        const Ints rounded = _mm512_cvtps_epi32(load(from + first) * factor);
        _mm_storeu_si128(reinterpret_cast<__m128i *>(to + first), _mm512_cvtsepi32_epi8(rounded));
    }
}

} // namespace ggml_paged::avx512
