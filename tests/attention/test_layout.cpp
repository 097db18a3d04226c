// Tests how the CPU back end divides a batch into tasks, for more threads than the test machine has.
#include "cpp/attention/cpu/layout.h"
#include "sequence_list.h"
#include "tests/c/harness.h"

using namespace ggml_paged;

namespace {

struct Planned {
    Planned(const std::vector<Length> & lengths, int32_t heads, int32_t kv_heads, int32_t threads, int32_t window = 0,
            int32_t chunk = 0) {
        const SequenceList list(lengths);
        shape = {list.queries(), list.cells, heads, kv_heads, heads / kv_heads, 128, 128, window,
                 chunk,          threads,    true,  false};
        layout.build(shape, list.batch());
    }

    static int64_t reads(const Task & task) {
        return int64_t{task.key_end - task.key_begin} * (task.head_end - task.head_begin);
    }

    // Returns the number of keys that are read for each KV head.
    int64_t keys_read() const {
        int64_t all = 0;
        for (const Layout::Work & work : layout.work()) {
            all += reads(work.task);
        }
        return all / shape.kv_heads;
    }

    // Returns the busiest thread's time divided by the mean, if each thread takes the next task as it becomes free. A
    // task's time comes from a roofline model, and not from the layout's own estimate.
    double imbalance() const {
        std::vector<double> busy(shape.threads);
        for (const Layout::Work & work : layout.work()) {
            const int64_t time = reads(work.task) * std::max(7, work.task.query_count * shape.group);
            *std::min_element(busy.begin(), busy.end()) += static_cast<double>(time);
        }
        return *std::max_element(busy.begin(), busy.end()) * shape.threads /
               std::accumulate(busy.begin(), busy.end(), 0.0);
    }

    Shape shape{};
    Layout layout;
};

std::vector<Length> on_one_prefix(int32_t sequences, int32_t shared) {
    std::vector<Length> lengths(sequences, {shared + 20, 1, shared});
    lengths[0].shared = 0;
    return lengths;
}

TEST(the_benchmarks_rows_are_balanced_for_up_to_64_threads) {
    using Lengths = std::vector<Length>;
    for (const int32_t threads : {2, 3, 8, 24, 64}) {
        CHECK(Planned(Lengths(32, {2048, 1}), 32, 8, threads).imbalance() < 1.2);
        CHECK(Planned(Lengths(1, {32768, 1}), 32, 8, threads).imbalance() < 1.2);
        CHECK(Planned(Lengths(32, {2048, 1}), 32, 4, threads).imbalance() < 1.2);
        CHECK(Planned(Lengths(16, {2048, 1}), 32, 32, threads).imbalance() < 1.2);
        CHECK(Planned(Lengths(64, {2048, 1}), 9, 3, threads).imbalance() < 1.2);
        CHECK(Planned(Lengths(1, {4096, 512}), 32, 8, threads).imbalance() < 1.2);
    }
}

TEST(ragged_batches_are_balanced_for_64_threads) {
    std::vector<Length> lengths = {{100000, 1}};
    CHECK(Planned(lengths, 16, 1, 64).imbalance() < 1.2);
    for (int32_t i = 1; i <= 100; ++i) {
        lengths.push_back({i * i / 2 + 3, 1 + i % 3});
    }
    CHECK(Planned(lengths, 32, 8, 64).imbalance() < 1.2);
    lengths.push_back({3000, 300});
    CHECK(Planned(lengths, 32, 8, 64).imbalance() < 1.2);
    CHECK(Planned(on_one_prefix(256, 16384), 32, 8, 64).imbalance() < 1.2);
}

TEST(cascade_attention_reads_a_shared_prefix_once) {
    const Planned planned(on_one_prefix(32, 2048), 9, 3, 2);
    CHECK(planned.keys_read() == 2048 + 32 * 20);
    CHECK(planned.layout.work().front().task.query_count == 32);
}

TEST(keys_outside_a_window_or_a_chunk_are_not_read) {
    CHECK(Planned({{10000, 1}}, 32, 8, 8, 300).keys_read() == 300);
    CHECK(Planned({{10000, 1}}, 32, 8, 8, 0, 4096).keys_read() == 10000 - 2 * 4096);
}

TEST(an_idle_sequence_is_not_read) {
    CHECK(Planned({{100000, 0}, {500, 1}}, 32, 8, 8).keys_read() == 500);
}

} // namespace
