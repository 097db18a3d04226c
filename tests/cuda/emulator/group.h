// Hopper's products of a group of four warps. Like a copy, each is done only at its wait.
#pragma once

#include "block.h"

#include <cstdint>

namespace twin {

// An operand in shared memory is its offset there.
struct GroupProduct {
    float (*c)[4];
    bool brain;
    bool adds;
    const uint32_t * a_registers; // null: `a` names A, and then B's columns are the panel's rows
    uint64_t a;
    uint64_t b;
};

void start_group_product(const GroupProduct & product);
void wait_for_group_products(Site site);

} // namespace twin
