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

// With TWIN_WRONG_PRODUCTS set, two fragments of A change places, as if the layout had been misread.
void multiply_f16(const Lanes & lanes);
void multiply_bf16(const Lanes & lanes);

} // namespace twin
