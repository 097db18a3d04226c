// Makes the attention op a ggml node that ggml-cuda launches.
#pragma once

#include "cpp/attention/gpu/backend.h"
#include "cpp/attention/node.h"

namespace ggml_paged::gpu {

// Returns the kernels' arguments for a node. The caller fills in the grid, the tables and the softmax states.
Arguments arguments_of(const Node & node, float * result);

// Throws unless `tables` is a contiguous i32 vector.
void check_tables(const ggml_tensor * tables);

} // namespace ggml_paged::gpu
