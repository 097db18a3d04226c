#include "cpp/common/threads.h"

#include "cpp/common/arguments.h"
#include "cpp/common/host/cgroups.h"
#include "cpp/common/host/share.h"

#include <algorithm>
#include <fstream>
#include <numeric>
#include <set>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

namespace ggml_paged {
namespace {

std::vector<int32_t> allowed_cpus() {
    std::vector<int32_t> cpus;
#ifdef __linux__
    if (cpu_set_t allowed; sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
        for (int32_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
            if (CPU_ISSET(cpu, &allowed)) {
                cpus.push_back(cpu);
            }
        }
        return cpus;
    }
#endif
    cpus.resize(std::thread::hardware_concurrency());
    std::iota(cpus.begin(), cpus.end(), 0);
    return cpus;
}

// True if the file, which holds a list such as "0-3,8", includes the CPU.
bool is_listed(int32_t cpu, const std::string & path) {
    std::ifstream list(path);
    for (int32_t first = 0; list >> first; list.ignore()) {
        int32_t last = first;
        if (list.peek() == '-') {
            list.ignore() >> last;
        }
        if (first <= cpu && cpu <= last) {
            return true;
        }
    }
    return false;
}

// Threads wait for the slowest at each barrier, so efficiency cores count only if there are no others.
int64_t physical_cores(const std::vector<int32_t> & cpus, const std::string & root) {
    std::set<std::string> performance;
    std::set<std::string> efficiency;
    for (const int32_t cpu : cpus) {
        std::string core = "cpu" + std::to_string(cpu); // A CPU of unknown topology counts as a core.
        std::string path = root;
        std::ifstream(path.append("/sys/devices/system/cpu/").append(core).append("/topology/thread_siblings")) >> core;
        (is_listed(cpu, root + "/sys/devices/cpu_atom/cpus") ? efficiency : performance).insert(core);
    }
    return static_cast<int64_t>(performance.empty() ? efficiency.size() : performance.size());
}

// Returns a cgroup's CPU quota, rounded down. No limit is written as "max" in cgroup v2, and as -1 in v1.
int64_t whole_cpus_in_quota(const std::string & folder) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
        quota = number_in(folder + "/cpu.cfs_quota_us").value_or(0);
        period = number_in(folder + "/cpu.cfs_period_us").value_or(0);
    }
    return quota > 0 && period > 0 ? quota / period : max_threads;
}

} // namespace

// ggml's threads spin at barriers, so one thread too many costs far more than one too few.
int32_t usable_cores(const std::vector<int32_t> & cpus, const std::string & root) {
    int64_t cores = physical_cores(cpus, root);
    for (const std::string & folder : cgroup_folders("cpu", root)) {
        cores = std::min(cores, whole_cpus_in_quota(folder));
    }
    return static_cast<int32_t>(std::clamp<int64_t>(cores, 1, max_threads));
}

int32_t resolve_threads(int32_t requested) {
    require_range(requested, 0, max_threads, "threads");
    static const int32_t cores = usable_cores(allowed_cpus());
    return requested > 0 ? requested : std::max(1, cores / replica_count());
}

} // namespace ggml_paged
