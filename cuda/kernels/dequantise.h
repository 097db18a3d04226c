// Dequantises 64 values of q8_0 or q4_0 to f16. Two quantised blocks together fill whole 32-bit words, so the place of
// every byte is a compile-time constant.
#pragma once

#include "cuda/kernels/tiling.h"

namespace ggml_paged::gpu::tensor {

using Chunk = Vector<uint32_t, 4>;

template <Type Stored>
class QuantBlockPair {
public:
    static constexpr int bytes = 2 * quant_block_bytes(Stored);

    GGML_PAGED_DEVICE explicit QuantBlockPair(const char * stored) {
        GGML_PAGED_UNROLL
        for (int i = 0; i < bytes / 4; ++i) {
            words_[i] = (&load<uint32_t>(stored))[i];
        }
    }

    // Returns the eight values from `8 * index` on, as f16.
    GGML_PAGED_DEVICE Chunk chunk(int index) const {
        constexpr int block_chunks = quant_block_values / chunk_values;
        const int block = index / block_chunks * quant_block_bytes(Stored);
        const int within = index % block_chunks;
        const uint32_t scale = pick_bytes(words_[block / 4], 0, block % 4 == 0 ? 0x1010 : 0x3232);
        Chunk values;
        GGML_PAGED_UNROLL
        for (int i = 0; i < 4; ++i) {
            // A quantised integer becomes f16 with no conversion, by being written into the low mantissa bits of a
            // constant. In the f16 value 1024 the lowest bit is worth 1, and in 64 it is worth 1/16.
            if constexpr (Stored == Type::q8_0) {
                const uint32_t levels = spread(block + 2 + within * chunk_values + 2 * i, 0x80808080);
                values.at[i] = unbias_and_scale(levels, 0x64806480, scale); // 1024 + 128
            } else if (const uint32_t both = spread(block + 2 + within % 2 * chunk_values + 2 * i, 0); within < 2) {
                values.at[i] = unbias_and_scale(both & 0x640f640f, 0x64086408, scale); // 1024 + 8
            } else {
                values.at[i] = unbias_and_scale((both & 0x00f000f0) | 0x54005400, 0x54805480, scale); // 64 + 8
            }
        }
        return values;
    }

private:
    // Returns the bytes at `at` and `at + 1`, XORed with `flipped_bits`, as two f16 values of the form 1024 + byte.
    GGML_PAGED_DEVICE uint32_t spread(int at, uint32_t flipped_bits) const {
        return pick_bytes(words_[at / 4] ^ flipped_bits, 0x64, at % 4 == 0 ? 0x4140 : 0x4342);
    }

    uint32_t words_[bytes / 4];
};

} // namespace ggml_paged::gpu::tensor
