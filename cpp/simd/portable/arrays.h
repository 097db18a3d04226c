// The operations of gnu_vectors.h, in standard C++.
#pragma once

#include <cstdint>
#include <cstring>

namespace ggml_paged::portable {

struct Vec {
    float values[4];

    float operator[](int lane) const { return values[lane]; }
};

template <typename Lane>
inline Vec vec_of(const Lane & lane) {
    return {{lane(0), lane(1), lane(2), lane(3)}};
}

template <typename T>
inline T unaligned(const void * from, size_t index = 0) {
    T value;
    std::memcpy(&value, static_cast<const char *>(from) + index * sizeof(T), sizeof(T));
    return value;
}

inline float from_bits(uint32_t bits) { return unaligned<float>(&bits); }

inline float from_f16(uint32_t half) {
    const uint32_t magnitude = half & 0x7fff;
    const uint32_t normal = ((magnitude << 13) + ((127 - 15) << 23)) | (magnitude >= 0x7c00 ? 0x7f800000 : 0);
    const float value = magnitude < 0x0400 ? static_cast<float>(magnitude) * 0x1p-24F : from_bits(normal);
    return (half & 0x8000) != 0 ? -value : value;
}

inline Vec operator+(Vec a, Vec b) {
    return vec_of([&](int i) { return a[i] + b[i]; });
}
inline Vec operator-(Vec a, Vec b) {
    return vec_of([&](int i) { return a[i] - b[i]; });
}
inline Vec operator*(Vec a, Vec b) {
    return vec_of([&](int i) { return a[i] * b[i]; });
}
inline Vec operator/(Vec a, Vec b) {
    return vec_of([&](int i) { return a[i] / b[i]; });
}

inline Vec splat(float x) { return {{x, x, x, x}}; }
inline Vec splat_f16(uint16_t x) { return splat(from_f16(x)); }
inline Vec load(const float * from) { return unaligned<Vec>(from); }
inline void store(float * to, Vec x) { std::memcpy(to, &x, sizeof(x)); }

inline Vec load_f16(const char * from) {
    return vec_of([&](int i) { return from_f16(unaligned<uint16_t>(from, i)); });
}

inline Vec load_bf16(const char * from) {
    return vec_of([&](int i) { return from_bits(uint32_t{unaligned<uint16_t>(from, i)} << 16); });
}

inline Vec load_int8(const char * from) {
    return vec_of([&](int i) { return static_cast<float>(unaligned<int8_t>(from, i)); });
}

inline Vec load_int4(const char * from, bool high) {
    return vec_of([&](int i) { return static_cast<float>((unaligned<uint8_t>(from, i) >> (high ? 4 : 0) & 15) - 8); });
}

inline Vec select_less(Vec a, Vec b, Vec x, Vec y) {
    return vec_of([&](int i) { return a[i] < b[i] ? x[i] : y[i]; });
}

inline Vec max(Vec a, Vec b) { return select_less(b, a, a, b); }

inline Vec low_bits_to_exponent(Vec x) {
    return vec_of([&](int i) { return from_bits(unaligned<uint32_t>(&x, i) << 23); });
}

} // namespace ggml_paged::portable
