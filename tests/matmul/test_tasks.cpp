// Counts the work that MatmulTasks gives to each of many threads. No thread is started.
#include "../c/harness.h"
#include "cpp/matmul/cpu/tasks.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>

using namespace ggml_paged;

namespace {

using Counts = std::vector<int64_t>;

// The rows of the matrices of Qwen3.5-35B-A3B, Qwen3.5-4B and Llama-3-8B, and of their output layers as they are cut.
constexpr int64_t dense_rows[] = {512, 1024, 2048, 2560, 4096, 8016, 8192, 9216, 14336, 24832, 31040};

// These have the strips of AVX2 and of AVX-512.
constexpr StripKernel kernels[] = {{16, 2, 0, 0, nullptr, nullptr}, {32, 3, 0, 0, nullptr, nullptr}};

// Routes each token to 8 of 256 experts, of which some are far more popular than others.
Counts routed(int64_t tokens) {
    std::mt19937 random(tokens);
    Counts counts(256);
    for (int64_t i = 0; i < 8 * tokens;) {
        int64_t & count = counts[random() % (1 + random() % 256)];
        i += count < tokens ? 1 : 0;
        count += count < tokens ? 1 : 0;
    }
    return counts;
}

// Returns each thread's work if all run at `speeds`, and checks that each row meets each token once.
Counts work_of(const StripKernel & kernel, int64_t rows, const Counts & tokens, const Counts & speeds, bool steals) {
    const auto threads = static_cast<int>(speeds.size());
    const int64_t all_tokens = std::accumulate(tokens.begin(), tokens.end(), int64_t{0});
    const auto tasks = std::make_unique<MatmulTasks>();
    tasks->divide(kernel, rows, tokens, threads, steals);
    std::vector<MatmulTasks::Cursor> cursors;
    std::vector<std::pair<int64_t, int>> free_at; // A heap of the threads that go on, by the time.
    for (int thread = 0; thread < threads; ++thread) {
        cursors.emplace_back(*tasks, thread);
        free_at.emplace_back(0, thread);
    }
    Counts work(threads);
    Counts row_sums(all_tokens + 1); // For each token, the sum of the squares of its rows' ends, as differences.
    while (!free_at.empty()) {
        std::pop_heap(free_at.begin(), free_at.end(), std::greater());
        auto & [time, thread] = free_at.back();
        const int64_t number = cursors[thread].take();
        if (number < 0) {
            free_at.pop_back();
            continue;
        }
        const MatmulTasks::Task task = (*tasks)[number];
        CHECK(task.tokens <= max_strip_tokens && task.tokens <= tokens[task.matrix]);
        const int64_t squares = task.end_row * task.end_row - task.first_row * task.first_row;
        row_sums[task.first_token] += squares;
        row_sums[task.first_token + task.tokens] -= squares;
        work[thread] += MatmulTasks::cost_of(task.end_row - task.first_row, task.tokens);
        time = work[thread] * 12 / speeds[thread];
        std::push_heap(free_at.begin(), free_at.end(), std::greater());
    }
    std::partial_sum(row_sums.begin(), row_sums.end(), row_sums.begin());
    CHECK(std::count(row_sums.begin(), row_sums.end(), rows * rows) == all_tokens);
    return work;
}

double most_over_mean(const Counts & work) {
    const auto total = static_cast<double>(std::accumulate(work.begin(), work.end(), int64_t{0}));
    return static_cast<double>(*std::max_element(work.begin(), work.end()) * work.size()) / total;
}

// A matmul has work for all if each thread can have five strips, or for one token five half strips, which are the least
// that a kernel computes. With less work too, no thread may have more than one strip over the mean.
void check_shares(const StripKernel & kernel, int64_t rows, const Counts & tokens, int64_t threads) {
    const Counts work = work_of(kernel, rows, tokens, Counts(threads, 1), false);
    const auto matrices = std::count_if(tokens.begin(), tokens.end(), [](int64_t count) { return count > 0; });
    const int64_t most_tokens = std::min<int64_t>(*std::max_element(tokens.begin(), tokens.end()), max_strip_tokens);
    const int64_t mean = std::accumulate(work.begin(), work.end(), int64_t{0}) / threads;
    CHECK(*std::max_element(work.begin(), work.end()) <=
          mean + 1 + MatmulTasks::cost_of(kernel.strip_rows, most_tokens));
    CHECK(most_over_mean(work) <= 1.2 ||
          matrices * rows < 5 * threads * kernel.strip_rows / (most_tokens == 1 ? 2 : 1));
}

TEST(no_thread_gets_a_fifth_more_than_the_mean) {
    for (const StripKernel & kernel : kernels) {
        for (const int64_t threads : {8, 12, 16, 24, 32, 48, 64, 96, 128, 144, 192}) {
            for (const int64_t tokens : {1, 4, 16, 512}) {
                for (const int64_t rows : dense_rows) {
                    check_shares(kernel, rows, {tokens}, threads);
                }
                check_shares(kernel, 512, routed(tokens), threads);
                check_shares(kernel, 2048, routed(tokens), threads);
            }
        }
    }
}

TEST(fast_threads_take_work_from_slow_ones_except_under_numa) {
    Counts speeds(16, 3);
    std::fill(speeds.begin() + 8, speeds.end(), 2);
    const Counts shared = work_of(kernels[0], 8192, {1}, speeds, true);
    const auto fast = std::accumulate(shared.begin(), shared.begin() + 8, int64_t{0});
    CHECK(10 * fast >= 14 * std::accumulate(shared.begin() + 8, shared.end(), int64_t{0}));
    CHECK(most_over_mean(work_of(kernels[0], 8192, {1}, speeds, false)) == 1);
}

TEST(a_thread_that_starts_first_reserves_only_the_task_that_it_computes) {
    const auto tasks = std::make_unique<MatmulTasks>();
    tasks->divide(kernels[0], 64, {1}, 2, true);
    MatmulTasks::Cursor first(*tasks, 0);
    MatmulTasks::Cursor second(*tasks, 1);
    CHECK(first.take() == 0 && first.expects(1));
    CHECK(second.take() == 2 && second.take() == 3 && second.take() == 1 && first.take() == -1);
}

TEST(odd_matmuls_are_computed_once) {
    for (const int64_t threads : {1, 3, 600}) {
        for (const Counts & tokens : {Counts{0, 0}, Counts{1}, Counts{0, 300, 0, 1, 129}}) {
            work_of(kernels[0], 23, tokens, Counts(threads, 1), true);
            work_of(kernels[1], 1000, tokens, Counts(threads, 1), false);
        }
    }
}

} // namespace
