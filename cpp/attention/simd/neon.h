// The vector operations of portable.h, on 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace ggml_paged::neon {

// Two registers. The kernel's tiles are sized for 16 vectors, and so fill all 32.
struct Vec {
    float32x4_t low;
    float32x4_t high;
};

constexpr int lanes = 8;

inline Vec operator+(Vec a, Vec b) { return {a.low + b.low, a.high + b.high}; }
inline Vec operator-(Vec a, Vec b) { return {a.low - b.low, a.high - b.high}; }
inline Vec operator*(Vec a, Vec b) { return {a.low * b.low, a.high * b.high}; }
inline Vec operator/(Vec a, Vec b) { return {a.low / b.low, a.high / b.high}; }

inline Vec splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
inline Vec load(const float * from) { return {vld1q_f32(from), vld1q_f32(from + 4)}; }

inline Vec load(const uint16_t * from) {
    const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(from));
    return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

inline void store(float * to, Vec x) {
    vst1q_f32(to, x.low);
    vst1q_f32(to + 4, x.high);
}

inline Vec fma(Vec a, Vec b, Vec c) { return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)}; }
inline Vec max(Vec a, Vec b) { return {vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high)}; }
inline bool any_greater(Vec a, Vec b) { return vmaxvq_u32(vcgtq_f32(a.low, b.low) | vcgtq_f32(a.high, b.high)) != 0; }

inline Vec zero_where_less(Vec x, Vec a, Vec b) {
    return {vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(x.low), vcltq_f32(a.low, b.low))),
            vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(x.high), vcltq_f32(a.high, b.high)))};
}

inline Vec low_bits_to_exponent(Vec x) {
    return {vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x.low), 23)),
            vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x.high), 23))};
}

inline void store_sums(Vec a, Vec b, Vec c, Vec d, float * ab, float * cd) {
    const float32x4_t sums =
        vpaddq_f32(vpaddq_f32(a.low + a.high, b.low + b.high), vpaddq_f32(c.low + c.high, d.low + d.high));
    vst1_f32(ab, vget_low_f32(sums));
    vst1_f32(cd, vget_high_f32(sums));
}

} // namespace ggml_paged::neon
