// Tests states that the C API cannot bring about: a pool that disagrees with its tables, a pool with no free block, and
// faked cores and cgroup limits.
#include "cpp/cache/block_tables.h"
#include "cpp/common/error.h"
#include "cpp/common/memory.h"
#include "cpp/common/threads.h"
#include "tests/c/harness.h"

#include <filesystem>
#include <fstream>

using namespace ggml_paged;

namespace {

struct OpenTables : BlockTables {
    OpenTables() : BlockTables(4, 16) { append(0, 20, nullptr, nullptr); }
    using BlockTables::pool_;
};

TEST(the_check_finds_a_leaked_reference) {
    OpenTables tables;
    CHECK_OK(guard([&] { tables.check(); }));
    tables.pool_.retain(40);
    CHECK(guard([&] { tables.check(); }) == GGML_PAGED_INTERNAL);
    CHECK_ERROR("cell 40 counts 1 references but 0 sequences hold it");
}

TEST(the_check_finds_a_cell_freed_too_soon) {
    OpenTables tables;
    tables.pool_.release(17);
    CHECK(guard([&] { tables.check(); }) == GGML_PAGED_INTERNAL);
    CHECK_ERROR("cell 17 counts 0 references but 1 sequences hold it");
}

TEST(any_free_cell_is_the_last_resort) {
    Pool pool(2, 2);
    pool.retain(0);
    CHECK(pool.place(std::nullopt) == 2);
    pool.retain(2);
    CHECK(pool.place(2) == 3);
    pool.retain(3);
    CHECK(pool.place(3) == 1);
    pool.retain(1);
    CHECK(!pool.place(1));
}

// A folder that stands in for the root of the file system.
struct FakeRoot {
    explicit FakeRoot(const char * name) : path((std::filesystem::temp_directory_path() / name).string()) {
        std::filesystem::remove_all(path);
    }

    void write(const std::string & name, const std::string & text) const {
        std::filesystem::create_directories(std::filesystem::path(path + name).parent_path());
        std::ofstream(path + name) << text;
    }

    std::string path;
};

TEST(available_memory_is_the_least_that_any_cgroup_leaves) {
    const FakeRoot root("ggml-paged-memory");
    root.write("/proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n");
    root.write("/proc/self/cgroup", "4:memory:/old\n0::/outer/inner\n");
    root.write("/sys/fs/cgroup/outer/inner/memory.max", "max\n");
    CHECK(available_host_bytes(root.path) == 1024000);
    root.write("/sys/fs/cgroup/outer/memory.max", "5000\n");
    root.write("/sys/fs/cgroup/outer/memory.current", "3000\n");
    root.write("/sys/fs/cgroup/outer/memory.stat", "anon 2000\ninactive_file 500\nactive_file 300\n");
    CHECK(available_host_bytes(root.path) == 2800);
    root.write("/sys/fs/cgroup/outer/memory.high", "4000\n");
    CHECK(available_host_bytes(root.path) == 1800);
    root.write("/sys/fs/cgroup/memory/old/memory.limit_in_bytes", "700\n");
    CHECK(available_host_bytes(root.path) == 700);
}

TEST(threads_are_the_physical_performance_cores_among_the_allowed_cpus) {
    const FakeRoot root("ggml-paged-cores");
    const char * siblings[] = {"03\n", "03\n", "0c\n", "0c\n", "10\n", "20\n", "40\n"};
    for (int cpu = 0; cpu < 7; ++cpu) {
        root.write("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings", siblings[cpu]);
    }
    CHECK(usable_cores({0, 1, 2, 3, 4, 5, 6}, root.path) == 5);
    CHECK(usable_cores({0, 1}, root.path) == 1);
    CHECK(usable_cores({0, 2, 8, 9}, root.path) == 4);
    root.write("/sys/devices/cpu_atom/cpus", "4,5-6\n");
    CHECK(usable_cores({0, 1, 2, 3, 4, 5, 6}, root.path) == 2);
    CHECK(usable_cores({4, 5, 6}, root.path) == 3);
}

TEST(threads_stay_within_the_quota_of_every_cgroup) {
    const FakeRoot root("ggml-paged-quota");
    const auto cores = [&] { return usable_cores({0, 1, 2, 3, 4, 5, 6, 7}, root.path); };
    const auto set_version_1 = [&](const std::string & folder, const char * quota) {
        root.write(folder + "/cpu.cfs_quota_us", quota);
        root.write(folder + "/cpu.cfs_period_us", "50000\n");
    };
    root.write("/proc/self/cgroup", "5:cpuset:/other\n3:cpu,cpuacct:/docker/id/job\n0::/outer/inner\n");
    root.write("/sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
    set_version_1("/sys/fs/cgroup/cpu,cpuacct/docker/id/job", "-1\n");
    set_version_1("/sys/fs/cgroup/cpu/other", "50000\n");
    CHECK(cores() == 8);
    root.write("/sys/fs/cgroup/outer/cpu.max", "650000 100000\n");
    CHECK(cores() == 6);
    set_version_1("/sys/fs/cgroup/cpu/docker", "250000\n");
    CHECK(cores() == 5);
    root.write("/proc/self/mountinfo", "37 36 0:33 /docker/id /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw\n");
    set_version_1("/sys/fs/cgroup/cpu,cpuacct/job", "150000\n");
    CHECK(cores() == 3);
    root.write("/sys/fs/cgroup/cpu.max", "20000 100000\n");
    CHECK(cores() == 1);
}

} // namespace
