// The operations of int8/avx2.h, on AVX2 with AVX-VNNI. The names here hide those of plain AVX2.
#pragma once

#include "cpp/simd/int8/avx2.h"

namespace ggml_paged::avx_vnni {

using namespace avx2;

constexpr bool has_vnni = true;

// These two intrinsics compile to AVX-VNNI or to AVX-512 VL, whichever the compiler's flags allow.
inline Ints add_half_dots(Ints sums, Ints a, Ints b) { return _mm256_dpwssd_epi32(sums, a, b); }
inline Ints add_byte_dots(Ints sums, Ints codes, Ints x) { return _mm256_dpbusd_epi32(sums, codes, x); }

} // namespace ggml_paged::avx_vnni
