// The op as a node that ggml-cuda launches.
#pragma once

#include "cpp/attention/node.h"
#include "cpp/gpu/plan.h"

namespace ggml_paged::gpu {

// All but the grid, the tables and the states.
Arguments arguments_of(const Node & node, float * result);

// Returns a view: the node's own tensor holds the result and then the states, so that the graph's allocator lends every
// layer the same memory for them. `on_cpu` runs if the node is given to the CPU.
ggml_tensor * add_node(ggml_context * ctx, const Node & node, CardPlan & plan, ggml_custom_op_t on_cpu);

// Throws unless it is an i32 vector.
void check_tables(const ggml_tensor * tables);

} // namespace ggml_paged::gpu
