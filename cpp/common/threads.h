// Chooses the number of CPU threads.
#pragma once

#include "ggml_paged/common.h"

namespace ggml_paged {

constexpr int32_t max_threads = 512;

// Returns `requested`, or for 0 the number of physical cores that this process may use. Throws if it is out of range.
GGML_PAGED_API int32_t resolve_threads(int32_t requested);

} // namespace ggml_paged
