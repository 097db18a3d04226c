// The instructions that a warp executes together, with the fragment layouts of the PTX manual. Each takes one of these
// structs from every lane.
#pragma once

#include "block.h"

#include <cstdint>

namespace twin {

struct Shuffle {
    uint32_t value;
    int from;
    uint32_t result;
};

struct MatrixLoad {
    const void * row;
    uint32_t * to;
};

struct Product {
    float * c;
    const uint32_t * a;
    uint32_t b[2];
};

void shuffle(const Lanes & lanes);
void vote_any(const Lanes & lanes);

void load_matrices(const Lanes & lanes);
void load_matrices_transposed(const Lanes & lanes);

void multiply_f16(const Lanes & lanes);
void multiply_bf16(const Lanes & lanes);

// The steps of a product, which group.h shares.
// With EMULATOR_WRONG_PRODUCTS set, two fragments of A change places, as if the layout had been misread.
const float * values_by_bits(bool brain);
void unpack_a(const uint32_t * words, int lane, const float * value_of, float (&a)[16][16]);
void add_product(const float (&a)[16][16], const float (&b)[16][8], float (&c)[16][8]);
void add_fragment(const float (&c)[16][8], int lane, float * fragment);

} // namespace twin
