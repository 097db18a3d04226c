// What the C API cannot bring about: a pool at odds with its tables, and a pool with no whole block left.
#include "cpp/cache/block_tables.h"
#include "cpp/common/error.h"
#include "harness.h"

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
    CHECK_ERROR("slot 40 counts 1 references but 0 sequences hold it");
}

void the_check_finds_a_slot_freed_too_soon() {
    OpenTables tables;
    tables.pool_.release(17);
    CHECK(guard([&] { tables.check(); }) == GGML_PAGED_INTERNAL);
    CHECK_ERROR("slot 17 counts 0 references but 1 sequences hold it");
}

void any_free_slot_is_the_last_resort() {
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

} // namespace

int main(int argc, char ** argv) {
    const test tests[] = {
        TEST(the_check_finds_a_leaked_reference),
        TEST(the_check_finds_a_slot_freed_too_soon),
        TEST(any_free_slot_is_the_last_resort),
    };
    return RUN_TESTS(tests, argc, argv);
}
