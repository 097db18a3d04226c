// Tests states that the C API cannot bring about: a pool that disagrees with its tables, a pool with no free block, and
// faked cgroup limits.
#include "cpp/cache/block_tables.h"
#include "cpp/common/error.h"
#include "cpp/common/memory.h"
#include "tests/c/harness.h"

#include <filesystem>
#include <fstream>

using namespace ggml_paged;

namespace {

struct OpenTables : BlockTables {
    OpenTables() : BlockTables(4, 16) { append(0, 20, nullptr, nullptr); }
    using BlockTables::pool_;
};

void the_check_finds_a_leaked_reference() {
    OpenTables tables;
    CHECK_OK(guard([&] { tables.check(); }));
    tables.pool_.retain(40);
    CHECK(guard([&] { tables.check(); }) == GGML_PAGED_INTERNAL);
    CHECK_ERROR("cell 40 counts 1 references but 0 sequences hold it");
}

void the_check_finds_a_cell_freed_too_soon() {
    OpenTables tables;
    tables.pool_.release(17);
    CHECK(guard([&] { tables.check(); }) == GGML_PAGED_INTERNAL);
    CHECK_ERROR("cell 17 counts 0 references but 1 sequences hold it");
}

void any_free_cell_is_the_last_resort() {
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

void available_memory_is_the_least_that_any_cgroup_leaves() {
    const std::string root = std::filesystem::temp_directory_path() / "ggml-paged-system";
    const auto write = [&](const std::string & name, const char * text) {
        std::filesystem::create_directories(std::filesystem::path(root + name).parent_path());
        std::ofstream(root + name) << text;
    };
    write("/proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n");
    write("/proc/self/cgroup", "4:memory:/old\n0::/outer/inner\n");
    write("/sys/fs/cgroup/outer/inner/memory.max", "max\n");
    CHECK(available_host_bytes(root) == 1024000);
    write("/sys/fs/cgroup/outer/memory.max", "5000\n");
    write("/sys/fs/cgroup/outer/memory.current", "3000\n");
    write("/sys/fs/cgroup/outer/memory.stat", "anon 2000\ninactive_file 500\nactive_file 300\n");
    CHECK(available_host_bytes(root) == 2800);
    write("/sys/fs/cgroup/memory/old/memory.limit_in_bytes", "700\n");
    CHECK(available_host_bytes(root) == 700);
}

} // namespace

int main(int argc, char ** argv) {
    const test tests[] = {
        TEST(available_memory_is_the_least_that_any_cgroup_leaves),
        TEST(the_check_finds_a_leaked_reference),
        TEST(the_check_finds_a_cell_freed_too_soon),
        TEST(any_free_cell_is_the_last_resort),
    };
    return RUN_TESTS(tests, argc, argv);
}
