// Stands in for the compiler's header, so that the x86 kernels run on any CPU through SIMDe.
#pragma once

// SIMDe 0.7 would call the compiler's vector builtins even on its unions.
#ifdef SIMDE_NO_VECTOR
#include <simde/hedley.h>
#undef HEDLEY_HAS_BUILTIN
#define HEDLEY_HAS_BUILTIN(name) 0
#endif

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <cstring>

// SIMDe 0.7 has this alias wrong.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe lacks the instructions below. Each is put together from its AVX2 or SSE form, as Intel's guide defines it.

template <typename Whole, typename Part, typename Convert>
Whole convert_halves(const void * from, Convert convert) {
    Part parts[2];
    std::memcpy(parts, from, sizeof(parts));
    const decltype(convert(parts[0])) halves[2] = {convert(parts[0]), convert(parts[1])};
    Whole whole;
    std::memcpy(&whole, halves, sizeof(whole));
    return whole;
}

template <typename Convert>
simde__m512i widen_bytes(simde__m128i x, Convert convert) {
    const simde__m128i halves[2] = {x, simde_mm_srli_si128(x, 8)};
    return convert_halves<simde__m512i, simde__m128i>(halves, convert);
}

#define BY_HALVES(Whole, Part, convert, x)                                                                             \
    [](auto all) { return convert_halves<Whole, Part>(&all, [](Part part) { return convert(part); }); }(x)

#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) BY_HALVES(simde__m512, simde__m128i, simde_mm256_cvtph_ps, x)
#endif
#ifndef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(x) BY_HALVES(simde__m512, simde__m256i, simde_mm256_cvtepi32_ps, x)
#endif
#ifndef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32(x) BY_HALVES(simde__m512i, simde__m256, simde_mm256_cvtps_epi32, x)
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x) BY_HALVES(simde__m512i, simde__m128i, simde_mm256_cvtepu16_epi32, x)
#endif
#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(x) widen_bytes(x, [](simde__m128i part) { return simde_mm256_cvtepi8_epi32(part); })
#endif
#ifndef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(x) widen_bytes(x, [](simde__m128i part) { return simde_mm256_cvtepu8_epi32(part); })
#endif

#ifndef _mm512_cvtepi32_epi16
inline simde__m256i truncate_to_halves(simde__m512i x) {
    int16_t all[32];
    std::memcpy(all, &x, sizeof(all));
    for (size_t i = 0; i < 16; ++i) {
        all[i] = all[2 * i];
    }
    return simde_mm256_loadu_si256(all);
}
#define _mm512_cvtepi32_epi16 truncate_to_halves
#endif

#ifndef _mm512_srai_epi32
inline simde__m512i shift_lanes_signed(simde__m512i x, int bits) {
    return convert_halves<simde__m512i, simde__m256i>(
        &x, [&](simde__m256i half) { return simde_mm256_srai_epi32(half, bits); });
}
#define _mm512_srai_epi32 shift_lanes_signed
#endif

#ifndef _mm512_shuffle_f32x4
inline simde__m512 shuffle_quarters(simde__m512 a, simde__m512 b, int choices) {
    float result[16];
    for (int i = 0; i < 4; ++i) {
        std::memcpy(result + 4 * i, reinterpret_cast<const float *>(i < 2 ? &a : &b) + (choices >> 2 * i & 3) * 4, 16);
    }
    return simde_mm512_loadu_ps(result);
}
#define _mm512_shuffle_f32x4 shuffle_quarters
#endif
