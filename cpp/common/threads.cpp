#include "cpp/common/threads.h"

#include "cpp/common/arguments.h"

#include <algorithm>
#include <fstream>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

namespace ggml_paged {
namespace {

// ggml's threads spin at barriers, so one thread too many costs far more than one too few.
int32_t usable_cores() {
    int64_t cores = std::thread::hardware_concurrency();
    if (int smt = 0; std::ifstream("/sys/devices/system/cpu/smt/active") >> smt && smt == 1) {
        cores /= 2;
    }
#ifdef __linux__
    if (cpu_set_t allowed; sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
        cores = std::min<int64_t>(cores, CPU_COUNT(&allowed));
    }
#endif
    if (int64_t quota = 0, period = 0; std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
        cores = std::min(cores, quota / period);
    }
    return static_cast<int32_t>(std::clamp<int64_t>(cores, 1, max_threads));
}

} // namespace

int32_t resolve_threads(int32_t requested) {
    require_range(requested, 0, max_threads, "threads");
    static const int32_t cores = usable_cores();
    return requested > 0 ? requested : cores;
}

} // namespace ggml_paged
