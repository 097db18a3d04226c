// Tests the rules for threads in docs/c-api.md. The tests find the most when they run under ThreadSanitizer.
#include "ggml_paged/attention.h"
#include "ggml_paged/scheduler.h"
#include "tests/c/harness.h"

#include <cmath>
#include <filesystem>
#include <mutex>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int threads = 4;

template <typename Work>
void on_each_thread(const Work & work) {
    std::vector<std::thread> running;
    running.reserve(threads);
    for (int i = 0; i < threads; ++i) {
        running.emplace_back(work, i);
    }
    for (std::thread & thread : running) {
        thread.join();
    }
}

struct Driver {
    ggml_paged_cache * cache = nullptr;
    ggml_paged_scheduler * scheduler = nullptr;
    int finished = 0;

    explicit Driver(const char * store = nullptr) {
        ggml_paged_cache_params pool;
        ggml_paged_cache_defaults(&pool, sizeof(pool));
        pool.blocks = 12;
        CHECK_OK(ggml_paged_cache_create(&pool, &cache));

        ggml_paged_swap_params swap;
        ggml_paged_swap_defaults(&swap, sizeof(swap));
        swap.block_bytes = 4;
        swap.read = [](void *, int32_t, void * to) { return memcpy(to, "good", 4) == to; };
        swap.write = [](void *, int32_t, const void * from) { return memcmp(from, "good", 4) == 0; };
        swap.store_path = store;
        swap.model_id = "made up";
        swap.always = true;
        CHECK_OK(ggml_paged_cache_set_swap(cache, &swap));

        ggml_paged_scheduler_params params;
        ggml_paged_scheduler_defaults(&params, sizeof(params));
        CHECK_OK(ggml_paged_scheduler_create(cache, &params, &scheduler));
    }

    Driver(const Driver &) = delete;
    Driver & operator=(const Driver &) = delete;

    ~Driver() {
        ggml_paged_cache_stats stats;
        CHECK_OK(ggml_paged_cache_get_stats(cache, &stats, sizeof(stats)));
        CHECK(stats.used_blocks == 0 && stats.swap_failures == 0);
        ggml_paged_scheduler_free(scheduler);
        ggml_paged_cache_free(cache);
    }

    void submit(int32_t first_token) const {
        std::vector<int32_t> prompt(50);
        std::iota(prompt.begin(), prompt.end(), first_token);
        ggml_paged_request request;
        ggml_paged_request_defaults(&request, sizeof(request));
        request.prompt = prompt.data();
        request.prompt_length = static_cast<int32_t>(prompt.size());
        int64_t id = 0;
        CHECK_OK(ggml_paged_scheduler_submit(scheduler, &request, &id));
    }

    // Returns whether there was work.
    bool step() {
        int32_t chunks = 0;
        CHECK_OK(ggml_paged_scheduler_next_step(scheduler, &chunks));
        std::vector<int32_t> sampled;
        for (int32_t i = 0; i < chunks; ++i) {
            ggml_paged_chunk chunk;
            ggml_paged_copy copy;
            CHECK_OK(ggml_paged_scheduler_get_chunk(scheduler, i, &chunk, sizeof(chunk)));
            CHECK_OK(ggml_paged_cache_append(cache, chunk.sequence, chunk.length, nullptr, &copy));
            sampled.insert(sampled.end(), chunk.samples ? 1 : 0, 7);
        }
        const auto count = static_cast<int32_t>(sampled.size());
        CHECK(chunks == 0 || ggml_paged_scheduler_commit(scheduler, sampled.data(), count) == GGML_PAGED_OK);
        for (bool found = true; found; finished += found ? 1 : 0) {
            ggml_paged_result result;
            CHECK_OK(ggml_paged_scheduler_take_result(scheduler, &result, sizeof(result), &found));
        }
        return chunks > 0;
    }
};

TEST(a_handle_moves_between_threads_that_take_turns) {
    Driver driver;
    std::mutex turn;
    on_each_thread([&](int thread) {
        for (int i = 0; i < 20; ++i) {
            const std::lock_guard lock(turn);
            driver.submit(thread + i);
            driver.step();
        }
    });
    while (driver.step()) {
    }
    CHECK(driver.finished == threads * 20);
}

TEST(separate_caches_run_at_once_on_one_store) {
    std::string store = std::filesystem::temp_directory_path() / "ggml-paged-threads-XXXXXX";
    CHECK(mkdtemp(store.data()) != nullptr);
    on_each_thread([&](int) {
        Driver driver(store.c_str());
        for (int i = 0; i < 20; ++i) {
            driver.submit(i % 8);
        }
        while (driver.step()) {
        }
        CHECK(driver.finished == 20);
    });
    CHECK(std::filesystem::remove_all(store) > 1);
}

// Each plan computes on one thread, because ggml's own threads are OpenMP's, which the sanitizer cannot follow.
TEST(separate_plans_compute_at_once_on_the_same_kv) {
    constexpr int32_t dim = 32;
    constexpr int32_t cells = 64;
    // Each cell's values are its index. The query is cell 0, all zeros, so the result is the mean of all the cells.
    std::vector<float> kv;
    for (int32_t cell = 0; cell < cells; ++cell) {
        kv.insert(kv.end(), dim, static_cast<float>(cell));
    }
    on_each_thread([&](int) {
        ggml_paged_plan_params params;
        ggml_paged_plan_defaults(&params, sizeof(params));
        params.queries = params.heads = params.kv_heads = params.threads = 1;
        params.k_dim = params.v_dim = dim;
        params.slots = cells;
        ggml_paged_plan * plan = nullptr;
        CHECK_OK(ggml_paged_plan_create(&params, &plan));
        const int32_t block = 0;
        const int32_t queries = 1;
        CHECK_OK(ggml_paged_plan_set_tables(plan, 1, &block, 1, cells, &cells, &queries));

        ggml_paged_arrays arrays;
        ggml_paged_arrays_defaults(&arrays, sizeof(arrays));
        arrays.k = arrays.v = arrays.q = kv.data();
        arrays.k_type = arrays.v_type = "f32";
        float result[dim] = {};
        CHECK_OK(ggml_paged_attention_compute(plan, &arrays, result));
        CHECK(std::abs(result[dim - 1] - 31.5F) < 1e-4F);
        ggml_paged_plan_free(plan);
    });
}

TEST(each_thread_has_its_own_last_error) {
    CHECK(ggml_paged_cache_check(nullptr) != GGML_PAGED_OK);
    on_each_thread([](int thread) {
        const Driver driver;
        for (int i = 0; i < 100; ++i) {
            CHECK(ggml_paged_scheduler_abort(driver.scheduler, 9000 + thread) == GGML_PAGED_NOT_FOUND);
            std::this_thread::yield();
            CHECK_ERROR(("00" + std::to_string(thread)).c_str());
        }
    });
    CHECK_ERROR("NULL");
}

} // namespace
