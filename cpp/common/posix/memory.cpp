#include "cpp/common/memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>

namespace ggml_paged {
namespace {

// Returns the number that follows `label` in the file, or with no label the number that the file starts with.
std::optional<int64_t> number_in(const std::string & path, const std::string & label = "") {
    std::ifstream file(path);
    for (std::string word; !label.empty() && file >> word && word != label;) {
    }
    int64_t number = 0;
    return file >> number ? std::optional(number) : std::nullopt;
}

struct CgroupFiles {
    const char * controller; // as /proc/self/cgroup names it
    const char * mount;
    const char * limit;
    const char * usage;
    const char * statistic_prefix;
};

constexpr CgroupFiles versions[] = {
    {"::", "/sys/fs/cgroup", "/memory.max", "/memory.current", ""},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"},
};

// Returns the bytes left under the tightest memory limit of the cgroup and its ancestors.
int64_t left_in_cgroup(const std::string & root, const CgroupFiles & files, std::string group) {
    int64_t left = INT64_MAX;
    while (true) {
        std::string folder = root;
        folder.append(files.mount).append(group);
        if (const std::optional<int64_t> limit = number_in(folder + files.limit)) {
            int64_t used = number_in(folder + files.usage).value_or(0);
            // The page cache can be reclaimed, so it counts as available, as it does in MemAvailable.
            for (const char * pages : {"active_file", "inactive_file"}) {
                used -= number_in(folder + "/memory.stat", files.statistic_prefix + std::string(pages)).value_or(0);
            }
            left = std::min(left, *limit - std::max<int64_t>(used, 0));
        }
        if (group.find('/') == std::string::npos) {
            return left;
        }
        group.erase(group.rfind('/'));
    }
}

} // namespace

int64_t available_host_bytes(const std::string & root) {
    const std::optional<int64_t> kibibytes = number_in(root + "/proc/meminfo", "MemAvailable:");
    int64_t bytes = kibibytes ? *kibibytes * 1024 : int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE) / 2;
    std::ifstream groups(root + "/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
        for (const CgroupFiles & files : versions) {
            if (const size_t at = line.find(files.controller); at != std::string::npos) {
                bytes = std::min(bytes, left_in_cgroup(root, files, line.substr(line.find(':', at + 1) + 1)));
            }
        }
    }
    return std::max<int64_t>(bytes, 0);
}

} // namespace ggml_paged
