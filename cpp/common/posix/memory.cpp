#include "cpp/common/memory.h"

#include "cpp/common/host/cgroups.h"

#include <unistd.h>

#include <algorithm>

namespace ggml_paged {
namespace {

struct MemoryLimit {
    const char * limit;
    const char * usage;
    const char * statistic_prefix;
};

// Past memory.high a process is not killed, but it is slowed almost to a halt.
constexpr MemoryLimit memory_limits[] = {
    {"/memory.max", "/memory.current", ""},
    {"/memory.high", "/memory.current", ""},
    {"/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"},
};

int64_t left_under(const MemoryLimit & files, const std::string & folder) {
    const std::optional<int64_t> limit = number_in(folder + files.limit);
    if (!limit) {
        return INT64_MAX;
    }
    int64_t used = number_in(folder + files.usage).value_or(0);
    // The page cache can be reclaimed, so it counts as available, as it does in MemAvailable.
    for (const char * pages : {"active_file", "inactive_file"}) {
        used -= number_in(folder + "/memory.stat", files.statistic_prefix + std::string(pages)).value_or(0);
    }
    return *limit - std::max<int64_t>(used, 0);
}

} // namespace

int64_t available_host_bytes(const std::string & root) {
    const std::optional<int64_t> kibibytes = number_in(root + "/proc/meminfo", "MemAvailable:");
    int64_t bytes = kibibytes ? *kibibytes * 1024 : int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE) / 2;
    for (const std::string & folder : cgroup_folders("memory", root)) {
        for (const MemoryLimit & files : memory_limits) {
            bytes = std::min(bytes, left_under(files, folder));
        }
    }
    return std::max<int64_t>(bytes, 0);
}

} // namespace ggml_paged
