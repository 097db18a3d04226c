// The version of ggml-paged.
#pragma once

#include "ggml_paged/common.h"

namespace ggml_paged {

// Returns the version in the top CMakeLists.txt, such as "1.2.3". cmake/core.cmake writes the definition.
GGML_PAGED_API const char * version();

} // namespace ggml_paged
