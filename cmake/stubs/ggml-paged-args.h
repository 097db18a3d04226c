// The hooks of common/arg.cpp under -DGGML_PAGED=OFF. The programs have none of our flags.
#pragma once

#include "arg.h"

namespace ggml_paged::hooks {

inline std::vector<common_arg> options() {
    return {};
}

inline void after_parsing(common_params &, llama_example, int, char **) {}

} // namespace ggml_paged::hooks
