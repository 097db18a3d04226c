// Emulates the instructions that a warp executes together, with the fragment layouts of the PTX manual. Each function
// takes one operand struct from every lane.
#pragma once

#include "block.h"

#include <cstdint>

namespace emulator {

struct Shuffle {
    uint32_t value;
    int from;
    uint32_t result;
};

struct MatrixLoad {
    const void * row;
    uint32_t * to;
};

struct Mma {
    float * c;
    const uint32_t * a;
    uint32_t b[2];
};

void shuffle(const Lanes & lanes);
void vote_any(const Lanes & lanes);

void load_matrices(const Lanes & lanes);
void load_matrices_transposed(const Lanes & lanes);

void mma_f16(const Lanes & lanes);
void mma_bf16(const Lanes & lanes);

// These are the steps of an MMA, which wgmma.cpp uses too. With EMULATOR_WRONG_LAYOUT set, the fragments of A change
// places, as if the manual had been misread.
const float * values_by_bits(bool is_bf16);
void unpack_a(const uint32_t * words, int lane, const float * value_of, float (&a)[16][16]);
void accumulate_matmul(const float (&a)[16][16], const float (&b)[16][8], float (&c)[16][8]);
void add_fragment(const float (&c)[16][8], int lane, float * fragment);

} // namespace emulator
