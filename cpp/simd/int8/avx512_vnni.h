// The operations of int8/avx2.h, on AVX-512 with VNNI. The names here hide those of plain AVX-512.
#pragma once

#include "cpp/simd/int8/avx512.h"

namespace ggml_paged::avx512_vnni {

using namespace avx512;

constexpr bool has_vnni = true;

inline Ints add_half_dots(Ints sums, Ints a, Ints b) { return _mm512_dpwssd_epi32(sums, a, b); }
inline Ints add_byte_dots(Ints sums, Ints codes, Ints x) { return _mm512_dpbusd_epi32(sums, codes, x); }

} // namespace ggml_paged::avx512_vnni
