// Newer versions of ggml compute only the nodes that have GGML_TENSOR_FLAG_COMPUTE.
#pragma once

#include "cpp/versions/choice.h"

namespace ggml_paged::by_version {

// Returns that flag, or 0 if this ggml has none and so cannot skip a node. `Flag` is ggml_tensor_flag.
template <typename Flag>
constexpr auto compute_flag(Preferred) -> decltype(static_cast<int>(Flag::GGML_TENSOR_FLAG_COMPUTE)) {
    return Flag::GGML_TENSOR_FLAG_COMPUTE;
}

template <typename Flag>
constexpr int compute_flag(Fallback) {
    return 0;
}

} // namespace ggml_paged::by_version
