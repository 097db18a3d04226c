// This fuzz target makes sequences of C API calls, with bad arguments, in any order, and with allocations that fail.
#include "calls.h"

void call_swap(World & world) {
    Input & input = world.input;
    switch (input.below(4)) {
        case 0: world.copies_fail = input.one_in(3); break;
        case 1: world.attempt([&] { return ggml_paged_cache_save(input.or_null(world.cache)); }); break;
        case 2: {
            const char * warning = nullptr;
            world.attempt([&] { return ggml_paged_cache_take_warning(world.cache, input.or_null(&warning)); });
            CHECK(warning == nullptr || strstr(warning, "computed again") != nullptr);
            break;
        }
        default: {
            const std::string folder = input.one_in(4) ? empty_folder() : "";
            ggml_paged_swap_params swap = world.swap_params();
            swap.size = input.or_bad(sizeof(swap));
            swap.host_bytes = input.or_bad(input.one_of({0, 1500, 7000}));
            swap.store_path = folder.empty() ? nullptr : folder.c_str();
            swap.store_bytes = input.or_bad(input.one_of({50, 2000}));
            swap.read = input.or_null(swap.read);
            world.attempt([&] { return ggml_paged_cache_set_swap(world.cache, input.or_null(&swap)); });
        }
    }
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t * data, size_t size) {
    Input input(data, size);
    const auto call = input.one_of({call_cache, call_scheduler, call_scheduler, call_plan});
    const int32_t block_size = input.one_of({1, 3, 4, 8});
    const int32_t window = input.one_of({0, 0, 1, 6});
    World world(input, block_size, window, input.one_in(4));
    call(world);
    return 0;
}
