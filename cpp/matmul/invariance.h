#pragma once

#include "cpp/matmul/strategy.h"

namespace ggml_paged {

// Whether, computed that way, the node's weights give a row the same bits in batches of 1 to 39 rows, on several
// numbers of threads. Which of ggml's kernels agree depends on the processor and the build, so it is tried.
bool is_invariant(const ggml_tensor & node, MatmulStrategy way, int32_t threads);

} // namespace ggml_paged
