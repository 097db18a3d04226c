// Tests at run time whether a matmul strategy is batch-invariant. Which of ggml's kernels agree with each other depends
// on the CPU and on the build, so it cannot be known in advance.
#pragma once

#include "cpp/matmul/strategy.h"

namespace ggml_paged {

// Returns true if, with this strategy, the node's weights give each row the same bits in trial batches of 1 to 39 rows,
// on several numbers of threads.
bool is_invariant(const ggml_tensor & node, MatmulStrategy strategy, int32_t threads);

} // namespace ggml_paged
