// Emulates wgmma, Hopper's MMA for a warp group of four warps. Like an asynchronous copy, each wgmma takes effect only
// at its wait.
#pragma once

#include "block.h"

#include <cstdint>

namespace emulator {

// Describes one wgmma. An operand in shared memory is given as its byte offset there.
struct Wgmma {
    float (*c)[4];
    bool is_bf16;
    bool accumulates;
    const uint32_t * a_registers; // If this is null, A is at offset `a`, and B's columns are the panel's rows.
    uint64_t a;
    uint64_t b;
};

void start_wgmma(const Wgmma & wgmma);
void wait_for_wgmma(Site site);

} // namespace emulator
