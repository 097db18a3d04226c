// All that ggml-cuda sees of ggml-paged. The node carries its own launch, so ggml-cuda links nothing of ours.
#pragma once

#include <ggml.h>

#include <cstring>

namespace ggml_paged::hooks {

struct CudaTag {
    uint64_t magic;
    bool (*launch)(const ggml_tensor * node, void * stream);
};

constexpr uint64_t cuda_magic = 0x5041474543554441; // "PAGECUDA"

// In op_params, after the function, the count and the pointer that ggml keeps for a custom op.
constexpr size_t cuda_tag_offset = 3 * sizeof(void *);

inline CudaTag cuda_tag(const ggml_tensor * node) {
    CudaTag tag;
    std::memcpy(&tag, reinterpret_cast<const char *>(node->op_params) + cuda_tag_offset, sizeof(tag));
    return tag;
}

inline bool is_cuda_attention(const ggml_tensor * node) {
    return node->op == GGML_OP_CUSTOM && cuda_tag(node).magic == cuda_magic;
}

// On the current card. It logs the cause of a failure.
inline bool launch_cuda_attention(const ggml_tensor * node, void * stream) {
    return cuda_tag(node).launch(node, stream);
}

} // namespace ggml_paged::hooks
