#include "cpp/attention/gpu/self_check.h"

#include "cpp/attention/gpu/launch.h"
#include "cpp/attention/gpu/tables.h"

#include <cmath>
#include <map>
#include <mutex>
#include <random>
#include <tuple>

namespace ggml_paged::gpu {
namespace {

// The test batch has a decode task that is split and merged, and a prefill task that needs a mask.
constexpr int32_t heads = 2;
constexpr int32_t decode_keys = 200;
constexpr int32_t prefill_keys = 70;
constexpr int32_t prefill_queries = 60;
constexpr int32_t queries = 1 + prefill_queries;
constexpr int32_t cells = decode_keys + prefill_keys;

// V's values are under 1. Rounding to bf16 moves a result by under 0.01, but a wrong key or column by some tenths.
constexpr float tolerance = 0.03F;

class TestBatch {
public:
    TestBatch(const KvRows & k, const KvRows & v) {
        const Shape shape = {queries, cells, heads, 1, heads, k.dim, v.dim, 0, 0, 1, true, false};
        a_.grid = grid_for(shape, 4);
        a_.tables = upload(write_tables(shape, a_.grid, batch(shape)));
        a_.q = reinterpret_cast<const char *>(upload(noise(queries * heads * k.dim)));
        a_.q_head_stride = sizeof(float) * k.dim;
        a_.q_row_stride = a_.q_head_stride * heads;
        a_.k = filled(k);
        a_.v = filled(v);
        a_.scale = 6 / std::sqrt(static_cast<float>(k.dim));
        place_states(a_, memory_.emplace_back(state_bytes(a_.grid, v.dim)).as<void>());
    }

    std::vector<float> run(Kernel kernel) {
        std::vector<float> result(static_cast<size_t>(queries) * heads * a_.v.dim, NAN);
        a_.result = upload(result);
        runtime().attend(kernel, a_, nullptr);
        runtime().copy(result.data(), a_.result, sizeof(float) * result.size(), nullptr);
        runtime().wait(nullptr);
        return result;
    }

private:
    static Sequences batch(const Shape & shape) {
        const int32_t run_counts[] = {1, 1};
        const ggml_paged_run runs[] = {{prefill_keys, decode_keys, 0}, {0, prefill_keys, 0}};
        std::vector<int32_t> owners = {0};
        std::vector<int32_t> positions = {decode_keys - 1};
        for (int32_t position = prefill_keys - prefill_queries; position < prefill_keys; ++position) {
            owners.push_back(1);
            positions.push_back(position);
        }
        Sequences sequences;
        sequences.read(shape, {2, run_counts, runs, queries, owners.data(), positions.data()});
        return sequences;
    }

    std::vector<float> noise(int32_t count) {
        std::vector<float> values(count);
        for (float & value : values) {
            value = std::uniform_real_distribution<float>(-1, 1)(random_);
        }
        return values;
    }

    template <typename T>
    T * upload(const std::vector<T> & values) {
        T * data = memory_.emplace_back(sizeof(T) * values.size()).template as<T>();
        runtime().copy(data, values.data(), sizeof(T) * values.size(), nullptr);
        return data;
    }

    KvRows filled(KvRows rows) {
        std::vector<char> stored(static_cast<size_t>(cells) * rows.head_bytes);
        ggml_quantize_chunk(ggml_type_of(rows.type), noise(cells * rows.dim).data(), stored.data(), 0, cells, rows.dim,
                            nullptr);
        rows.data = upload(stored);
        rows.head_stride = rows.cell_stride = rows.head_bytes;
        return rows;
    }

    std::minstd_rand random_{1}; // NOLINT(bugprone-random-generator-seed): the same case each time
    std::vector<Memory> memory_;
    Arguments a_{};
};

bool kernels_agree(int32_t device, const KvRows & k, const KvRows & v) {
    const DeviceGuard device_guard(device);
    TestBatch batch(k, v);
    const std::vector<float> plain = batch.run(Kernel::plain);
    const std::vector<float> tensor = batch.run(Kernel::tensor);
    for (size_t i = 0; i < plain.size(); ++i) {
        if (!(std::abs(tensor[i] - plain[i]) <= tolerance)) {
            warn_once("on CUDA device " + std::to_string(device) + " the tensor-core kernel gave " +
                      std::to_string(tensor[i]) + " where the plain kernel gave " + std::to_string(plain[i]) +
                      ", so the plain kernel runs instead. This is a bug: please report it");
            return false;
        }
    }
    return true;
}

} // namespace

bool tensor_kernel_passes_self_check(int32_t device, const KvRows & k, const KvRows & v) {
    static std::mutex mutex;
    static std::map<std::tuple<int32_t, Type, int32_t, Type, int32_t>, bool> verdicts;
    const std::scoped_lock lock(mutex);
    const auto key = std::tuple(device, k.type, k.dim, v.type, v.dim);
    if (verdicts.count(key) == 0) {
        verdicts.emplace(key, kernels_agree(device, k, v));
    }
    return verdicts.at(key);
}

} // namespace ggml_paged::gpu
