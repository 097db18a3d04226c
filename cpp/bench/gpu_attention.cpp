// Times the op on CUDA device 0 through the C API for plain arrays, so it needs no ggml-cuda, which takes long to
// build. It takes the settings of attention.cpp, and prints one line of JSON with the median time of a layer.
#include "cpp/attention/gpu/device.h"
#include "cpp/bench/attention_batch.h"
#include "cpp/bench/program.h"
#include "cpp/common/ggml_types.h"
#include "cpp/common/stopwatch.h"

using namespace ggml_paged;

namespace {

constexpr int rounds = 5;

// The noise repeats after a prime number of rows, so that no two neighbouring blocks are alike.
gpu::Memory noise_on_gpu(ggml_type type, int64_t rows, int32_t dim) {
    const int64_t distinct_rows = std::min<int64_t>(rows, 16381);
    std::vector<float> values(distinct_rows * dim);
    std::minstd_rand random(1); // NOLINT(bugprone-random-generator-seed): the same inputs each time
    std::generate(values.begin(), values.end(), [&] { return std::uniform_real_distribution<float>(-2, 2)(random); });
    std::vector<char> stored(distinct_rows * ggml_row_size(type, dim));
    ggml_quantize_chunk(type, values.data(), stored.data(), 0, distinct_rows, dim, nullptr);

    const size_t bytes = rows * ggml_row_size(type, dim);
    gpu::Memory memory(bytes);
    for (size_t at = 0; at < bytes; at += stored.size()) {
        const void * from = at == 0 ? stored.data() : memory.as<char>();
        gpu::runtime().copy(memory.as<char>() + at, from, std::min(stored.size(), bytes - at), nullptr);
    }
    return memory;
}

void run(const std::vector<std::string> & arguments) {
    const Settings s(arguments);
    const gpu::DeviceGuard device_guard(0);
    ggml_paged_plan_params params = s.plan_params();
    params.cuda_device = 0;
    const PlanPointer plan = create_plan(params);
    AttentionBatch(s).set(*plan, AttentionBatch::Order::shuffled);

    const ggml_type type = type_named(s.type.c_str(), "type");
    const int64_t kv_rows = s.pool_cells() * s.kv_heads;
    const size_t tensor_bytes = kv_rows * ggml_row_size(type, s.dim);
    const gpu::Memory kv = noise_on_gpu(type, 2 * kv_rows * s.layers, s.dim);
    const gpu::Memory q = noise_on_gpu(GGML_TYPE_F32, int64_t{params.queries} * s.heads, s.dim);
    const gpu::Memory result(sizeof(float) * params.queries * s.heads * s.dim);
    ggml_paged_arrays arrays;
    ggml_paged_arrays_defaults(&arrays, sizeof(arrays));
    arrays.q = q.as<float>();
    arrays.k_type = arrays.v_type = s.type.c_str();

    // The first round is not timed, because it runs the self-check and uploads the tables.
    std::vector<double> seconds;
    for (int round = 0; round <= rounds; ++round) {
        const double start = now_in_seconds();
        for (int32_t i = 0; i < s.repeats * s.layers; ++i) {
            const char * k = kv.as<char>() + 2 * tensor_bytes * (i % s.layers);
            arrays.k = k;
            arrays.v = k + tensor_bytes;
            require_ok(ggml_paged_attention_compute(plan.get(), &arrays, result.as<float>()));
        }
        gpu::runtime().wait(nullptr);
        seconds.push_back((now_in_seconds() - start) / s.repeats / s.layers);
    }
    std::sort(seconds.begin() + 1, seconds.end());
    std::cout << R"({"kernel": ")" << ggml_paged_plan_kernel(plan.get()) << R"(", "kv_bytes": )" << 2 * tensor_bytes
              << R"(, "seconds": )" << seconds[1 + rounds / 2] << "}\n";
}

} // namespace

int main(int argc, char ** argv) {
    return run_program(run, argc, argv);
}
