// Older versions of ggml lack some types of weights. Each function here returns its type, or else GGML_TYPE_COUNT,
// which no tensor has. `Type` is ggml_type.
#pragma once

#include "cpp/versions/choice.h"

namespace ggml_paged::by_version {

template <typename Type>
constexpr auto q2_0_type(Preferred) -> decltype(Type::GGML_TYPE_Q2_0) {
    return Type::GGML_TYPE_Q2_0;
}

template <typename Type>
constexpr Type q2_0_type(Fallback) {
    return Type::GGML_TYPE_COUNT;
}

template <typename Type>
constexpr auto nvfp4_type(Preferred) -> decltype(Type::GGML_TYPE_NVFP4) {
    return Type::GGML_TYPE_NVFP4;
}

template <typename Type>
constexpr Type nvfp4_type(Fallback) {
    return Type::GGML_TYPE_COUNT;
}

} // namespace ggml_paged::by_version
