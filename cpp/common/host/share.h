// This process's share of the host, as the environment states it. The functions throw if a variable is malformed.
#pragma once

#include "ggml_paged/common.h"

namespace ggml_paged {

// Returns GGML_PAGED_REPLICAS, or 1. That many processes with the same model divide the cores and the memory equally.
GGML_PAGED_API int32_t replica_count();

// Returns the host memory for all replicas together: GGML_PAGED_MEMORY, or else what is available now plus
// `allocated_bytes`, which this process has already taken and the caller counts itself.
GGML_PAGED_API int64_t host_memory_bytes(int64_t allocated_bytes = 0);

} // namespace ggml_paged
