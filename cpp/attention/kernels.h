#pragma once

#include "cpp/attention/task.h"

#include <vector>

namespace ggml_paged {

// Those that this processor can run, fastest first.
const std::vector<Kernel> & available_kernels();

// For null, the one that GGML_PAGED_KERNEL names, or else the fastest.
const Kernel & choose_kernel(const char * name);

} // namespace ggml_paged
