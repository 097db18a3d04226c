#pragma once

#include "ggml_paged/common.h"

namespace ggml_paged {

constexpr int32_t max_threads = 512;

// `requested`, checked; or for 0, one thread for each physical core that this process may use.
GGML_PAGED_API int32_t resolve_threads(int32_t requested);

} // namespace ggml_paged
