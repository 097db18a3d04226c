#include "warp.h"

#include <ggml.h>

#include <cstdlib>
#include <cstring>
#include <vector>

namespace emulator {
namespace {

template <typename T>
T & of(const Lanes & lanes, int lane) {
    return *static_cast<T *>(lanes[lane]);
}

template <bool Transposed>
void load(const Lanes & lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
        uint16_t m[8][8];
        for (int row = 0; row < 8; ++row) {
            std::memcpy(m[row], of<MatrixLoad>(lanes, 8 * matrix + row).row, sizeof(m[row]));
        }
        for (int lane = 0; lane < warp_size; ++lane) {
            const int i = lane / 4;
            const int j = lane % 4 * 2;
            const uint32_t low = Transposed ? m[j][i] : m[i][j];
            const uint32_t high = Transposed ? m[j + 1][i] : m[i][j + 1];
            of<MatrixLoad>(lanes, lane).to[matrix] = low | high << 16;
        }
    }
}

template <typename Convert>
std::vector<float> all_values(const Convert & convert) {
    std::vector<float> values(1 << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) {
        values[bits] = convert(static_cast<uint16_t>(bits));
    }
    return values;
}

void multiply(const Lanes & lanes, bool is_bf16) {
    const float * value_of = values_by_bits(is_bf16);
    float a[16][16];
    float b[16][8];
    for (int lane = 0; lane < warp_size; ++lane) {
        const Mma & mma = of<Mma>(lanes, lane);
        unpack_a(mma.a, lane, value_of, a);
        for (int i = 0; i < 4; ++i) {
            b[lane % 4 * 2 + i / 2 * 8 + i % 2][lane / 4] = value_of[mma.b[i / 2] >> 16 * (i % 2) & 0xffff];
        }
    }
    float c[16][8] = {};
    accumulate_matmul(a, b, c);
    for (int lane = 0; lane < warp_size; ++lane) {
        add_fragment(c, lane, of<Mma>(lanes, lane).c);
    }
}

} // namespace

const float * values_by_bits(bool is_bf16) {
    static const std::vector<float> f16 = all_values(ggml_fp16_to_fp32);
    static const std::vector<float> bf16 = all_values([](uint16_t bits) { return ggml_bf16_to_fp32({bits}); });
    return (is_bf16 ? bf16 : f16).data();
}

void unpack_a(const uint32_t * words, int lane, const float * value_of, float (&a)[16][16]) {
    static const int wrong = std::getenv("EMULATOR_WRONG_LAYOUT") != nullptr ? 2 : 0;
    for (int word = 0; word < 4; ++word) {
        for (int half = 0; half < 2; ++half) {
            a[lane / 4 + word % 2 * 8][lane % 4 * 2 + word / 2 * 8 + half] =
                value_of[words[word ^ wrong] >> 16 * half & 0xffff];
        }
    }
}

void accumulate_matmul(const float (&a)[16][16], const float (&b)[16][8], float (&c)[16][8]) {
    for (int i = 0; i < 16; ++i) {
        for (int k = 0; k < 16; ++k) {
            for (int j = 0; j < 8; ++j) {
                c[i][j] += a[i][k] * b[k][j];
            }
        }
    }
}

void add_fragment(const float (&c)[16][8], int lane, float * fragment) {
    for (int word = 0; word < 4; ++word) {
        fragment[word] += c[lane / 4 + word / 2 * 8][lane % 4 * 2 + word % 2];
    }
}

void shuffle(const Lanes & lanes) {
    for (int lane = 0; lane < warp_size; ++lane) {
        auto & mine = of<Shuffle>(lanes, lane);
        mine.result = of<Shuffle>(lanes, mine.from & (warp_size - 1)).value;
    }
}

void vote_any(const Lanes & lanes) {
    bool any = false;
    for (int lane = 0; lane < warp_size; ++lane) {
        any |= of<bool>(lanes, lane);
    }
    for (int lane = 0; lane < warp_size; ++lane) {
        of<bool>(lanes, lane) = any;
    }
}

void load_matrices(const Lanes & lanes) {
    load<false>(lanes);
}

void load_matrices_transposed(const Lanes & lanes) {
    load<true>(lanes);
}

void mma_f16(const Lanes & lanes) {
    multiply(lanes, false);
}

void mma_bf16(const Lanes & lanes) {
    multiply(lanes, true);
}

} // namespace emulator
