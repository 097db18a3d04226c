// Reads one element of a head as a float, in any of the KV cache's types.
#pragma once

#include "cuda/kernels/common.h"

namespace ggml_paged::gpu {

// ggml quantises in blocks of 32 values. A block starts with an f16 scale and, except in q8_0, ends with 16 bytes of
// nibbles.
constexpr int quant_block_values = 32;

constexpr int quant_block_bytes(Type type) {
    switch (type) {
        case Type::q8_0: return 34;
        case Type::q4_1: return 20; // An f16 offset follows the scale.
        case Type::q5_0: return 22; // The fifth bits of the 32 values precede the nibbles.
        case Type::q5_1: return 24; // The block has both q4_1's offset and q5_0's fifth bits.
        default: return 18;
    }
}

// Looks up one of the 16 levels of iq4_nl. The constants hold a signed byte for each level, the lowest first.
GGML_PAGED_DEVICE int nonlinear_level(int index) {
    const uint64_t levels = index < 8 ? 0xf6eaddcfbfad9881 : 0x7159453526190d01;
    return static_cast<int8_t>(levels >> index % 8 * 8);
}

template <Type Stored>
GGML_PAGED_DEVICE float quantised_element(const char * block, int i) {
    const float scale = from_f16(load<uint16_t>(block));
    if constexpr (Stored == Type::q8_0) {
        return scale * static_cast<float>(load<int8_t>(block + 2 + i));
    }
    const char * nibbles = block + quant_block_bytes(Stored) - 16;
    int level = load<uint8_t>(nibbles + i % 16) >> (i / 16 * 4) & 15;
    if constexpr (Stored == Type::q5_0 || Stored == Type::q5_1) {
        level |= (load<uint8_t>(nibbles - 4 + i / 8) >> i % 8 & 1) << 4;
    }
    if constexpr (Stored == Type::q4_1 || Stored == Type::q5_1) {
        return scale * static_cast<float>(level) + from_f16(load<uint16_t>(block + 2));
    } else if constexpr (Stored == Type::iq4_nl) {
        return scale * static_cast<float>(nonlinear_level(level));
    } else {
        return scale * static_cast<float>(level - (Stored == Type::q5_0 ? 16 : 8));
    }
}

template <Type Stored>
GGML_PAGED_DEVICE float element(const char * head, int d) {
    if constexpr (Stored == Type::f32) {
        return (&load<float>(head))[d];
    } else if constexpr (Stored == Type::f16) {
        return from_f16((&load<uint16_t>(head))[d]);
    } else if constexpr (Stored == Type::bf16) {
        return from_bf16((&load<uint16_t>(head))[d]);
    } else if constexpr (Stored == Type::f8_e4m3) {
        // The e4m3 bits are read as an f16, whose exponent bias is 8 more, hence the factor 256. 0x7f means NaN.
        const int bits = load<uint8_t>(head + d);
        return (bits & 0x7f) == 0x7f ? NAN : 256 * from_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7);
    } else {
        return quantised_element<Stored>(head + d / quant_block_values * quant_block_bytes(Stored),
                                         d % quant_block_values);
    }
}

} // namespace ggml_paged::gpu
