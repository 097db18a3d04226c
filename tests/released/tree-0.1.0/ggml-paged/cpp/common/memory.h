#pragma once

#include "ggml_paged/common.h"

#include <string>

namespace ggml_paged {

// What this process could still take, within the limits of its cgroups. `root` holds proc and sys.
GGML_PAGED_API int64_t available_host_bytes(const std::string & root = "");

} // namespace ggml_paged
