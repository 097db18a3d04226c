// The op as a node that ggml-cuda launches.
#pragma once

#include "cpp/attention/gpu/backend.h"
#include "cpp/attention/node.h"

namespace ggml_paged::gpu {

// All but the grid, the tables and the states.
Arguments arguments_of(const Node & node, float * result);

// Throws unless it is an i32 vector.
void check_tables(const ggml_tensor * tables);

} // namespace ggml_paged::gpu
