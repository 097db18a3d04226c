// Finds how much host memory is available.
#pragma once

#include "ggml_paged/common.h"

#include <string>

namespace ggml_paged {

// Returns the bytes that this process could still allocate, within the limits of its cgroups. `root` is the folder that
// holds proc and sys, which a test may fake.
GGML_PAGED_API int64_t available_host_bytes(const std::string & root = "");

} // namespace ggml_paged
