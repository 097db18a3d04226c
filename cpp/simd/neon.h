// The vector operations of portable.h, on 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace ggml_paged::neon {

// A Vec is two registers. The kernels' tiles are sized for 16 Vecs, and so fill all 32 registers.
struct Vec {
    float32x4_t low;
    float32x4_t high;
};

constexpr int lanes = 8;
constexpr int registers = 16;

inline Vec operator+(Vec a, Vec b) { return {a.low + b.low, a.high + b.high}; }
inline Vec operator-(Vec a, Vec b) { return {a.low - b.low, a.high - b.high}; }
inline Vec operator*(Vec a, Vec b) { return {a.low * b.low, a.high * b.high}; }
inline Vec operator/(Vec a, Vec b) { return {a.low / b.low, a.high / b.high}; }

inline Vec splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
inline Vec load(const float * from) { return {vld1q_f32(from), vld1q_f32(from + 4)}; }

inline uint8x8_t load_8_bytes(const char * from) { return vld1_u8(reinterpret_cast<const uint8_t *>(from)); }
inline uint8x16_t load_16_bytes(const char * from) { return vld1q_u8(reinterpret_cast<const uint8_t *>(from)); }

inline Vec splat_f16(uint16_t x) {
    const float32x4_t all = vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(x)));
    return {all, all};
}

inline Vec load_f16(const char * from) {
    const float16x8_t halves = vreinterpretq_f16_u8(load_16_bytes(from));
    return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

inline Vec load_bf16(const char * from) {
    const uint16x8_t halves = vreinterpretq_u16_u8(load_16_bytes(from));
    return {vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(halves), 16)),
            vreinterpretq_f32_u32(vshll_high_n_u16(halves, 16))};
}

inline Vec to_floats(int16x8_t x) {
    return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(x))), vcvtq_f32_s32(vmovl_high_s16(x))};
}
inline int16x8_t int8s(const char * from) { return vmovl_s8(vreinterpret_s8_u8(load_8_bytes(from))); }

inline int16x8_t int4s(const char * from, bool high) {
    const uint8x8_t bytes = load_8_bytes(from);
    return vreinterpretq_s16_u16(vsubl_u8(high ? vshr_n_u8(bytes, 4) : vand_u8(bytes, vdup_n_u8(15)), vdup_n_u8(8)));
}

inline Vec load_int8(const char * from) { return to_floats(int8s(from)); }
inline Vec load_int4(const char * from, bool high) { return to_floats(int4s(from, high)); }
inline Vec in_register(Vec x) { return x; }

inline void store(float * to, Vec x) {
    vst1q_f32(to, x.low);
    vst1q_f32(to + 4, x.high);
}

inline Vec fma(Vec a, Vec b, Vec c) { return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)}; }
inline Vec max(Vec a, Vec b) { return {vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high)}; }
inline Vec max_across(Vec x) { return splat(vmaxvq_f32(vmaxq_f32(x.low, x.high))); }

inline Vec select_less(Vec a, Vec b, Vec x, Vec y) {
    return {vbslq_f32(vcltq_f32(a.low, b.low), x.low, y.low), vbslq_f32(vcltq_f32(a.high, b.high), x.high, y.high)};
}

inline Vec zero_where_less(Vec x, Vec a, Vec b) {
    return {vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(x.low), vcltq_f32(a.low, b.low))),
            vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(x.high), vcltq_f32(a.high, b.high)))};
}

inline Vec low_bits_to_exponent(Vec x) {
    return {vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x.low), 23)),
            vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x.high), 23))};
}

constexpr int sum_order[lanes] = {0, 4, 1, 5, 2, 6, 3, 7};

inline void store_sums(Vec a, Vec b, Vec c, Vec d, float * ab, float * cd) {
    const float32x4_t sums =
        vpaddq_f32(vpaddq_f32(a.low + a.high, b.low + b.high), vpaddq_f32(c.low + c.high, d.low + d.high));
    vst1_f32(ab, vget_low_f32(sums));
    vst1_f32(cd, vget_high_f32(sums));
}

struct Group {
    int16x8_t parts[4];
};

inline Group load_int8_group(const char * from) {
    return {{int8s(from), int8s(from + 8), int8s(from + 16), int8s(from + 24)}};
}

inline Group load_int4_group(const char * from) {
    return {{int4s(from, false), int4s(from + 8, false), int4s(from, true), int4s(from + 8, true)}};
}

inline Group round_to_group(const float * from, Vec factor) {
    const auto part = [&](int first) {
        const Vec x = load(from + first) * factor;
        return vcombine_s16(vqmovn_s32(vcvtnq_s32_f32(x.low)), vqmovn_s32(vcvtnq_s32_f32(x.high)));
    };
    return {{part(0), part(8), part(16), part(24)}};
}

inline Vec dot(const Group & a, const Group & b) {
    int32x4_t low = vmull_s16(vget_low_s16(a.parts[0]), vget_low_s16(b.parts[0]));
    int32x4_t high = vmull_high_s16(a.parts[0], b.parts[0]);
    for (int i = 1; i < 4; ++i) {
        low = vmlal_s16(low, vget_low_s16(a.parts[i]), vget_low_s16(b.parts[i]));
        high = vmlal_high_s16(high, a.parts[i], b.parts[i]);
    }
    return {vcvtq_f32_s32(low), vcvtq_f32_s32(high)};
}

} // namespace ggml_paged::neon
