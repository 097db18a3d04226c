// The hooks of ggml-cuda.cu under -DGGML_PAGED=OFF.
#pragma once

namespace ggml_paged::hooks {

inline bool is_cuda_attention(const void *) {
    return false;
}

inline bool launch_cuda_attention(const void *, void *) {
    return false;
}

} // namespace ggml_paged::hooks
