// Cuts a batch into tasks, and deals them out so that a card's blocks end together.
#pragma once

#include "cpp/attention/sequences.h"
#include "cuda/arguments.h"

namespace ggml_paged::gpu {

Grid grid_for(const Shape & shape, int32_t multiprocessors);

// In the format of cuda/tables.h. Cuts fall on key numbers, so where the blocks lie changes no bit of the result.
std::vector<int32_t> write_tables(const Shape & shape, const Grid & grid, const Sequences & sequences);

} // namespace ggml_paged::gpu
