// The x86 intrinsics, with the operators that GCC and Clang give their vectors. In MSVC those vectors are unions.
#pragma once

#include "cpp/common/compiler.h"

#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns of the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#if !GGML_PAGED_GNU

// The operators are static so that the linker never uses a copy that was compiled for another instruction set.
#define GGML_PAGED_OPERATOR(Type, sign, intrinsic)                                                                     \
    static GGML_PAGED_INLINE Type operator sign(Type a, Type b) { return intrinsic(a, b); }

GGML_PAGED_OPERATOR(__m128, +, _mm_add_ps)
GGML_PAGED_OPERATOR(__m256, +, _mm256_add_ps)
GGML_PAGED_OPERATOR(__m256, -, _mm256_sub_ps)
GGML_PAGED_OPERATOR(__m256, *, _mm256_mul_ps)
GGML_PAGED_OPERATOR(__m256, /, _mm256_div_ps)
GGML_PAGED_OPERATOR(__m512, +, _mm512_add_ps)
GGML_PAGED_OPERATOR(__m512, -, _mm512_sub_ps)
GGML_PAGED_OPERATOR(__m512, *, _mm512_mul_ps)
GGML_PAGED_OPERATOR(__m512, /, _mm512_div_ps)
GGML_PAGED_OPERATOR(__m256i, &, _mm256_and_si256)
GGML_PAGED_OPERATOR(__m256i, |, _mm256_or_si256)
GGML_PAGED_OPERATOR(__m256i, ^, _mm256_xor_si256)
GGML_PAGED_OPERATOR(__m512i, &, _mm512_and_si512)
GGML_PAGED_OPERATOR(__m512i, |, _mm512_or_si512)
GGML_PAGED_OPERATOR(__m512i, ^, _mm512_xor_si512)

static GGML_PAGED_INLINE __m256 operator-(__m256 x) { return x * _mm256_set1_ps(-1); }
static GGML_PAGED_INLINE __m512 operator-(__m512 x) { return x * _mm512_set1_ps(-1); }
static GGML_PAGED_INLINE __m256i operator~(__m256i x) { return x ^ _mm256_set1_epi32(-1); }
static GGML_PAGED_INLINE __m512i operator~(__m512i x) { return x ^ _mm512_set1_epi32(-1); }

#endif
