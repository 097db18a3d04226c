// This is all that ggml-cuda sees of ggml-paged. A node carries its launch function, so ggml-cuda links none of ours.
#pragma once

#include <ggml.h>

#include <cstring>

namespace ggml_paged::hooks {

struct CudaTag {
    bool (*launch)(const ggml_tensor * node, void * stream); // This uses the current GPU, and logs any failure.
};

constexpr size_t cuda_tag_offset = 3 * sizeof(void *); // in op_params, after ggml's three fields for a custom op

// rpc-server takes a node's op_params from the network, so they prove nothing. A tag counts only if the node's padding,
// which ggml zeroes and never copies or sends, holds this value.
constexpr uint64_t cuda_mark = 0x5041474543554441; // "PAGECUDA"

inline CudaTag cuda_tag(const ggml_tensor * node) {
    CudaTag tag;
    std::memcpy(&tag, reinterpret_cast<const char *>(node->op_params) + cuda_tag_offset, sizeof(tag));
    return tag;
}

inline bool is_cuda_attention(const ggml_tensor * node) {
    return node->op == GGML_OP_CUSTOM && std::memcmp(node->padding, &cuda_mark, sizeof(cuda_mark)) == 0;
}

inline bool launch_cuda_attention(const ggml_tensor * node, void * stream) {
    return cuda_tag(node).launch(node, stream);
}

} // namespace ggml_paged::hooks
