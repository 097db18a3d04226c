// Helpers for the code that takes matmul nodes over from ggml-cpu.
#pragma once

#include "cpp/matmul/tag.h"

#include <ggml-backend.h>

#include <cstring>

namespace ggml_paged {

// ggml marks a MUL_MAT that stands for a Hadamard transform with a hint, and computes it row by row. We leave it alone.
inline bool is_matmul(const ggml_tensor & node) {
    const bool has_hint = node.op_params[1] != 0;
    return !ggml_is_empty(&node) && (node.op == GGML_OP_MUL_MAT_ID || (node.op == GGML_OP_MUL_MAT && !has_hint));
}

// True if the node only gives another tensor's memory a new shape.
inline bool is_view(const ggml_tensor & node) {
    return node.op == GGML_OP_VIEW || node.op == GGML_OP_RESHAPE || node.op == GGML_OP_PERMUTE ||
           node.op == GGML_OP_TRANSPOSE;
}

// Returns the tensor that owns the memory of a view, or else the tensor itself.
inline const ggml_tensor * memory_of(const ggml_tensor * tensor) {
    return tensor->view_src != nullptr ? tensor->view_src : tensor;
}

// Returns the buffer that holds the weights, or null if the graph computes them and they have no buffer yet.
inline ggml_backend_buffer_t buffer_of(const ggml_tensor & weights) {
    return memory_of(&weights)->buffer;
}

// The tag is tied to the node's address (see tag.h), so a copy of the node is not tagged.
inline void write_tag(ggml_tensor & node, const ggml_paged_cpu_tag & tag) {
    const uint64_t mark = ggml_paged_cpu_mark_of(&node);
    static_assert(sizeof(node.padding) >= sizeof(mark));
    std::memcpy(node.padding, &mark, sizeof(mark));
    std::memcpy(reinterpret_cast<char *>(node.op_params) + GGML_PAGED_CPU_TAG_OFFSET, &tag, sizeof(tag));
}

// Hands a tagged node back to ggml, or to ggml's reference path.
inline void compute_untagged(const ggml_paged_cpu_thread & thread, const ggml_tensor & node, bool reference) {
    ggml_tensor untagged = node;
    thread.compute(&thread, &untagged, reference, nullptr, 0);
}

} // namespace ggml_paged
