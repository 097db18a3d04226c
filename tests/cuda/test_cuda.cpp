// Tests plans for a GPU, and the op in a graph on ggml's CUDA back end. test_cuda_graph.py runs these tests on the
// emulator or on a GPU.
#include "cuda/tables.h"
#include "ggml_paged/cuda.h"
#include "tests/c/harness.h"

#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <string>
#include <vector>

using namespace ggml_paged::gpu;

namespace {

constexpr int32_t block_size = 16;
constexpr int32_t dim = 64;

using PlanPointer = std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)>;

ggml_backend_dev_t backend_device() {
    ggml_backend_dev_t device = ggml_backend_dev_by_name("CUDA0");
    CHECK(device != nullptr);
    return device;
}

PlanPointer make_plan(int32_t queries, int32_t cells, int32_t heads, int32_t kv_heads, bool on_gpu = true) {
    ggml_paged_plan_params params;
    ggml_paged_plan_defaults(&params, sizeof(params));
    params.queries = queries;
    params.slots = cells;
    params.heads = heads;
    params.kv_heads = kv_heads;
    params.k_dim = params.v_dim = dim;
    if (on_gpu) {
        CHECK_OK(ggml_paged_cuda_device_of(backend_device(), &params.cuda_device));
    }
    ggml_paged_plan * plan = nullptr;
    CHECK_OK(ggml_paged_plan_create(&params, &plan));
    return {plan, ggml_paged_plan_free};
}

// Sets a batch of sequences that all start with the same `shared` tokens.
void set_batch(ggml_paged_plan * plan, const std::vector<int32_t> & kv_lens, int32_t queries_each, int32_t shared = 0) {
    const int32_t width = *std::max_element(kv_lens.begin(), kv_lens.end()) / block_size + 1;
    std::vector<int32_t> tables;
    int32_t next = shared / block_size;
    for (const int32_t length : kv_lens) {
        for (int32_t i = 0; i < width; ++i) {
            tables.push_back(i < shared / block_size ? i : i * block_size < length ? next++ : -1);
        }
    }
    const std::vector<int32_t> q_lens(kv_lens.size(), queries_each);
    CHECK_OK(ggml_paged_plan_set_tables(plan, static_cast<int32_t>(kv_lens.size()), tables.data(), width, block_size,
                                        kv_lens.data(), q_lens.data()));
}

ggml_context_ptr make_context() {
    return ggml_context_ptr(ggml_init({16 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
}

// Returns the number of keys that each non-empty queue reads.
std::vector<int64_t> queue_keys(const ggml_paged_plan * plan) {
    int64_t length = 0;
    CHECK_OK(ggml_paged_cuda_tables_length(plan, &length));
    const ggml_context_ptr ctx = make_context();
    ggml_tensor * tensor = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, length);
    const ggml_backend_buffer_ptr memory(
        ggml_backend_alloc_ctx_tensors_from_buft(ctx.get(), ggml_backend_cpu_buffer_type()));
    CHECK_OK(ggml_paged_cuda_write_tables(plan, tensor));
    const auto task_at = [&](int32_t at) {
        return *reinterpret_cast<const Task *>(static_cast<int32_t *>(tensor->data) + at);
    };

    // The queues' first tasks end where the first pages begin.
    int32_t end = INT32_MAX;
    std::vector<int64_t> keys;
    for (int32_t queue = 0; first_task_at(queue) < end && task_at(first_task_at(queue)).query_count > 0; ++queue) {
        keys.push_back(0);
        for (int32_t at = first_task_at(queue); at != 0; at = task_at(at).next_at) {
            keys.back() += task_at(at).key_end - task_at(at).key_begin;
            end = std::min(end, task_at(at).pages_at);
        }
    }
    return keys;
}

int64_t sum(const std::vector<int64_t> & values) {
    return std::accumulate(values.begin(), values.end(), int64_t{0});
}

TEST(a_shared_prefix_is_read_once_for_each_full_tile_of_queries) {
    const PlanPointer plan = make_plan(256, 1 << 23, 32, 8);
    const std::vector<int32_t> lengths(256, 16384 + 20);
    set_batch(plan.get(), lengths, 1);
    CHECK(sum(queue_keys(plan.get())) == int64_t{256} * lengths[0]);
    set_batch(plan.get(), lengths, 1, 16384);
    constexpr int64_t tiles = 256 * 4 / 128;
    CHECK(sum(queue_keys(plan.get())) == tiles * 16384 + int64_t{256} * 20);
}

TEST(the_queues_of_a_large_gpu_get_equal_shares) {
    const std::vector<int32_t> batches[] = {{32768}, std::vector<int32_t>(32, 2048), {90000, 3000, 2500, 20000, 4000}};
    for (const std::vector<int32_t> & lengths : batches) {
        const PlanPointer plan = make_plan(32, 1 << 20, 32, 8);
        set_batch(plan.get(), lengths, 1);
        const std::vector<int64_t> keys = queue_keys(plan.get());
        CHECK(sum(keys) == std::accumulate(lengths.begin(), lengths.end(), int64_t{0}));
        constexpr int64_t queues = 2 * 132 / 8;
        CHECK(*std::max_element(keys.begin(), keys.end()) <= sum(keys) / queues * 11 / 10);
    }
}

class Graph {
public:
    static constexpr int32_t queries = 48;
    static constexpr int32_t cells = 4096;

    Graph(bool plan_on_gpu, ggml_backend_t backend, int64_t tables_length = 4096)
        : plan(make_plan(queries, cells, 4, 2, plan_on_gpu)), backend_(backend) {
        ggml_context * ctx = ctx_.get();
        ggml_tensor * q = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, dim, 4, queries);
        ggml_tensor * k = ggml_new_tensor_3d(ctx, GGML_TYPE_F16, dim, 2, cells);
        ggml_tensor * v = ggml_new_tensor_3d(ctx, GGML_TYPE_F16, dim, 2, cells);
        ggml_paged_attention_params params;
        ggml_paged_attention_defaults(&params, sizeof(params));
        params.scale = 1;
        params.cuda_tables = tables = plan_on_gpu ? ggml_new_tensor_1d(ctx, GGML_TYPE_I32, tables_length) : nullptr;
        result_ = ggml_paged_attention(ctx, q, k, v, plan.get(), &params);
        CHECK(result_ != nullptr);
        graph_ = ggml_new_graph(ctx);
        ggml_build_forward_expand(graph_, result_);
        memory_.reset(ggml_backend_alloc_ctx_tensors(ctx, backend));
        for (ggml_tensor * tensor : {q, k, v}) {
            fill(tensor);
        }
    }

    std::vector<float> compute() const {
        CHECK(tables == nullptr || ggml_paged_cuda_write_tables(plan.get(), tables) == GGML_PAGED_OK);
        CHECK(ggml_backend_graph_compute(backend_.get(), graph_) == GGML_STATUS_SUCCESS);
        std::vector<float> values(ggml_nelements(result_));
        ggml_backend_tensor_get(result_, values.data(), 0, ggml_nbytes(result_));
        return values;
    }

    PlanPointer plan;
    ggml_tensor * tables;

private:
    void fill(ggml_tensor * tensor) {
        std::vector<float> values(ggml_nelements(tensor));
        std::generate(values.begin(), values.end(),
                      [&] { return std::uniform_real_distribution<float>(-1, 1)(random_); });
        std::vector<char> stored(ggml_nbytes(tensor));
        ggml_quantize_chunk(tensor->type, values.data(), stored.data(), 0, ggml_nrows(tensor), dim, nullptr);
        ggml_backend_tensor_set(tensor, stored.data(), 0, stored.size());
    }

    std::minstd_rand random_{1}; // NOLINT(bugprone-random-generator-seed): each graph has the same data
    ggml_backend_ptr backend_;
    ggml_context_ptr ctx_ = make_context();
    ggml_backend_buffer_ptr memory_;
    ggml_tensor * result_;
    ggml_cgraph * graph_;
};

ggml_backend_t gpu_backend() {
    return ggml_backend_dev_init(backend_device(), nullptr);
}

bool close(const std::vector<float> & a, const std::vector<float> & b) {
    return std::equal(a.begin(), a.end(), b.begin(), [](float x, float y) { return std::abs(x - y) < 3e-3F; });
}

// ggml-cuda captures the second run and replays the rest.
TEST(one_graph_serves_batch_after_batch_and_a_small_one_after_a_large_equals_a_fresh_run) {
    const Graph reused(true, gpu_backend());
    const Graph on_cpu(false, ggml_backend_cpu_init());
    const std::pair<std::vector<int32_t>, int32_t> batches[] = {
        {{900, 700}, 24}, {{3000}, 1}, {std::vector<int32_t>(48, 300), 1}, {{1500, 40}, 20}, {{3}, 2}, {{0}, 0}};
    for (const auto & [lengths, queries_each] : batches) {
        const Graph fresh(true, gpu_backend());
        for (const Graph * graph : {&reused, &fresh, &on_cpu}) {
            set_batch(graph->plan.get(), lengths, queries_each, lengths.size() == 48 ? 256 : 0);
        }
        CHECK(reused.compute() == fresh.compute());
        CHECK(close(reused.compute(), on_cpu.compute()));
    }
    CHECK(std::string(ggml_paged_plan_kernel(reused.plan.get())).find("cuda-") == 0);
}

TEST(a_refused_batch_leaves_the_old_one) {
    const Graph graph(true, gpu_backend());
    set_batch(graph.plan.get(), {100}, 3);
    const std::vector<float> before = graph.compute();
    const int32_t one = 1;
    const ggml_paged_run outside = {Graph::cells, 1, 0};
    CHECK(ggml_paged_plan_set_runs(graph.plan.get(), 1, &one, &outside, 0, nullptr, nullptr) ==
          GGML_PAGED_INVALID_ARGUMENT);
    CHECK(graph.compute() == before);
}

TEST(tables_that_are_too_short_are_refused) {
    const Graph graph(true, gpu_backend(), 8);
    CHECK(ggml_paged_cuda_write_tables(graph.plan.get(), graph.tables) == GGML_PAGED_TOO_LARGE);
    CHECK_ERROR("but cuda_tables holds 8");
}

TEST(only_a_gpu_plan_takes_tables_and_it_needs_them) {
    const ggml_context_ptr ctx = make_context();
    ggml_tensor * rows = ggml_new_tensor_3d(ctx.get(), GGML_TYPE_F32, dim, 1, 16);
    const PlanPointer on_gpu = make_plan(16, 16, 1, 1);
    CHECK(ggml_paged_attention(ctx.get(), rows, rows, rows, on_gpu.get(), nullptr) == nullptr);
    CHECK_ERROR("cuda_tables is NULL");

    ggml_paged_attention_params params;
    ggml_paged_attention_defaults(&params, sizeof(params));
    params.cuda_tables = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, 1 << 16);
    CHECK(ggml_paged_cuda_write_tables(on_gpu.get(), params.cuda_tables) == GGML_PAGED_OUT_OF_ORDER);
    CHECK(ggml_paged_attention(ctx.get(), rows, rows, rows, make_plan(16, 16, 1, 1, false).get(), &params) == nullptr);
    CHECK_ERROR("the plan is for the CPU");

    int32_t device = 0;
    CHECK(ggml_paged_cuda_device_of(ggml_backend_dev_by_name("CPU"), &device) == GGML_PAGED_UNSUPPORTED);
    CHECK_ERROR("CPU is not a CUDA device");
}

TEST(a_gpu_node_on_the_cpu_is_correct_and_logs_a_warning) {
    std::string log;
    const Graph misplaced(true, ggml_backend_cpu_init());
    const Graph on_cpu(false, ggml_backend_cpu_init());
    set_batch(misplaced.plan.get(), {100, 30}, 3);
    set_batch(on_cpu.plan.get(), {100, 30}, 3);
    ggml_log_set([](ggml_log_level, const char * text, void * to) { *static_cast<std::string *>(to) += text; }, &log);
    CHECK(close(misplaced.compute(), on_cpu.compute()));
    ggml_log_set(nullptr, nullptr);
    CHECK(log.find("planned for a GPU runs on the CPU") != std::string::npos);
}

} // namespace
