// Plans a batch for the GPU. Keys that sequences share become common tasks (cascade attention), and long tasks are
// split along their keys (split-K), so that all thread blocks finish at about the same time.
#pragma once

#include "cpp/attention/sequences.h"
#include "cuda/arguments.h"

namespace ggml_paged::gpu {

// Returns the launch grid for a shape, on a GPU that runs `resident_blocks` thread blocks at once.
Grid grid_for(const Shape & shape, int32_t architecture, int32_t resident_blocks);

// Returns the batch in the format of cuda/tables.h. Splits depend only on the keys' order in their sequence, so where
// the KV blocks lie changes no bit of the result.
std::vector<int32_t> write_tables(const Shape & shape, const Grid & grid, const Sequences & sequences);

} // namespace ggml_paged::gpu
