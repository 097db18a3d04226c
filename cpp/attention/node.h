// Stores the attention op in a node of a ggml graph, and reads it back.
//
// The node is a GGML_OP_CUSTOM, because a new enum value would conflict with every op that ggml adds. Our parameters
// lie at the end of its op_params, which ggml leaves unused.
#pragma once

#include "cpp/attention/operands.h"

#include <ggml.h>

#include <array>

struct ggml_paged_plan;

namespace ggml_paged {

using Backend = ggml_paged_plan;

// Our parameters take at most this much of the end of op_params. A back end may use the bytes before them.
constexpr size_t node_params_bytes = 24;

struct Node {
    ggml_tensor * q;
    ggml_tensor * k;
    ggml_tensor * v;
    ggml_tensor * slopes; // may be null
    ggml_tensor * sinks;  // may be null
    ggml_tensor * tables; // null on the CPU
    float scale;
    float softcap;
};

// Adds the node to `ctx`, and returns its result tensor, of the given shape. `backend` must outlive the graph.
ggml_tensor * write_node(ggml_context * ctx, const Node & node, const std::array<int64_t, 3> & shape,
                         Backend & backend);
Node read_node(const ggml_tensor & tensor);
Backend & backend_of(const ggml_tensor & tensor);

// Throws if `ctx` has too little memory left for these tensors and their data, where ggml would abort.
void check_context_memory(ggml_context * ctx, size_t tensors, size_t data_bytes);

inline const float * floats_of(const ggml_tensor * tensor) {
    return tensor != nullptr ? static_cast<const float *>(tensor->data) : nullptr;
}

} // namespace ggml_paged
