// Chooses the number of CPU threads.
#pragma once

#include "ggml_paged/common.h"

#include <string>
#include <vector>

namespace ggml_paged {

constexpr int32_t max_threads = 512;

// Returns how many threads can compute at full speed on the logical CPUs `cpus`: one for each physical core, leaving
// out efficiency cores as llama.cpp does, and no more than any cgroup's quota allows. `root` is the folder that holds
// proc and sys, which a test may fake.
GGML_PAGED_API int32_t usable_cores(const std::vector<int32_t> & cpus, const std::string & root = "");

// Returns `requested`, or for 0 this replica's share of the usable cores within the process's affinity. Throws if it is
// out of range.
GGML_PAGED_API int32_t resolve_threads(int32_t requested);

} // namespace ggml_paged
