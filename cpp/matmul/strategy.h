// Ways to compute one of ggml's matrix products. Left to itself, ggml picks a kernel by the number of rows, and its
// kernels round differently.
#pragma once

#include "cpp/common/buffer.h"

#include <ggml-backend.h>

#include <vector>

namespace ggml_paged {

enum class MatmulStrategy : uint8_t {
    stock,
    our_kernel, // for weights in floats
    in_fours,   // rows are padded, so that repacked weights never take the kernel for one row
    by_rows,    // each row is a matrix of its own
    reference,  // ggml's use_ref, for this node alone
};

const char * name_of(MatmulStrategy way);

// Those that could serve the node, the fastest first. The last needs no trial.
std::vector<MatmulStrategy> strategies_for(const ggml_tensor & node);

// Tags the node, so that ggml-cpu computes it that way. Padded rows are multiplied in `room`, which must outlive the
// node, and which any number of nodes may share.
void set_strategy(MatmulStrategy way, ggml_tensor & node, FloatBuffer & room);

// Null for what the graph computes.
ggml_backend_buffer_t buffer_of(const ggml_tensor & weights);

} // namespace ggml_paged
