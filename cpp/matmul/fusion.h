// The graph pass that fuses a matmul with the nodes that follow it.
#pragma once

#include "cpp/matmul/cpu/runner.h"

namespace ggml_paged {

// Finds runs of nodes that begin with a matmul that `runner` has tagged. The matmul then writes the result of the run's
// last node, and ggml skips the rest of the run. The CPU back end must compute the whole graph, with no eval callback.
//
// No node or edge is removed. ggml's allocator reuses one graph's placement for the next graph of that size, so the
// lifetimes of tensors must not depend on which matmuls a batch gives to us.
GGML_PAGED_API void fuse_matmuls(ggml_cgraph & graph, const MatmulRunner & runner);

} // namespace ggml_paged
