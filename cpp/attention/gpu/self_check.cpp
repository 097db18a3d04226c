#include "cpp/attention/gpu/self_check.h"

#include "cpp/attention/gpu/launch.h"
#include "cpp/attention/gpu/tables.h"
#include "cpp/attention/reference.h"
#include "cpp/attention/tensor_rows.h"
#include "cpp/common/error.h"

#include <cmath>
#include <map>
#include <mutex>
#include <random>
#include <tuple>

namespace ggml_paged::gpu {
namespace {

// The test batch has a task of each kind: one for decode that is split and merged, one for drafts, and one for prefill.
constexpr int32_t heads = 2;
constexpr int32_t decode_keys = 200;
constexpr int32_t drafts_keys = 90;
constexpr int32_t drafts_queries = 10;
constexpr int32_t prefill_keys = 70;
constexpr int32_t prefill_queries = 60;
constexpr int32_t queries = 1 + drafts_queries + prefill_queries;
constexpr int32_t cells = decode_keys + drafts_keys + prefill_keys;

// V's values are under 1. Rounding to bf16 moves a result by under 0.01, but a wrong key or column by some tenths.
constexpr float tolerance = 0.03F;

class TestBatch {
public:
    TestBatch(int32_t architecture, const KvRows & k, const KvRows & v) {
        const Shape shape = {queries, cells, heads, 1, heads, k.dim, v.dim, 0, 0, 1, true, false};
        const std::vector<float> q = noise(queries * heads * k.dim);
        const std::vector<char> keys = stored(k);
        const std::vector<char> values = stored(v);
        a_.grid = grid_for(shape, architecture, 4);
        a_.tables = upload(write_tables(shape, a_.grid, batch(shape)));
        a_.q = reinterpret_cast<const char *>(upload(q));
        a_.q_head_stride = sizeof(float) * k.dim;
        a_.q_row_stride = a_.q_head_stride * heads;
        a_.k = uploaded(k, keys);
        a_.v = uploaded(v, values);
        a_.scale = 6 / std::sqrt(static_cast<float>(k.dim));
        place_states(a_, memory_.emplace_back(state_bytes(a_.grid, v.dim)).as<void>());

        expected_.resize(static_cast<size_t>(queries) * heads * v.dim);
        const Operands operands = {reinterpret_cast<const char *>(q.data()),
                                   a_.q_head_stride,
                                   a_.q_row_stride,
                                   on_host(k, keys),
                                   on_host(v, values),
                                   a_.scale,
                                   0,
                                   nullptr,
                                   nullptr,
                                   expected_.data()};
        reference_attention(shape, operands, batch(shape), 0, 1);
    }

    // Describes the first result that is wrong, or returns an empty text.
    std::string fault_of(Kernel kernel) {
        std::vector<float> result(expected_.size(), NAN);
        a_.result = upload(result);
        runtime().attend(kernel, a_, nullptr);
        runtime().copy(result.data(), a_.result, sizeof(float) * result.size(), nullptr);
        runtime().wait(nullptr);
        for (size_t i = 0; i < result.size(); ++i) {
            if (!(std::abs(result[i] - expected_[i]) <= tolerance)) {
                return "gave " + std::to_string(result[i]) + " where the CPU gave " + std::to_string(expected_[i]);
            }
        }
        return "";
    }

private:
    static Sequences batch(const Shape & shape) {
        const int32_t run_counts[] = {1, 1, 1};
        const ggml_paged_run runs[] = {
            {prefill_keys + drafts_keys, decode_keys, 0}, {prefill_keys, drafts_keys, 0}, {0, prefill_keys, 0}};
        const int32_t queries_of[] = {1, drafts_queries, prefill_queries};
        std::vector<int32_t> owners;
        std::vector<int32_t> positions;
        for (int32_t sequence = 0; sequence < 3; ++sequence) {
            for (int32_t from_end = queries_of[sequence]; from_end > 0; --from_end) {
                owners.push_back(sequence);
                positions.push_back(runs[sequence].length - from_end);
            }
        }
        Sequences sequences;
        sequences.read(shape, {3, run_counts, runs, queries, owners.data(), positions.data()});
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

    std::vector<char> stored(const KvRows & rows) {
        std::vector<char> bytes(static_cast<size_t>(cells) * rows.head_bytes);
        ggml_quantize_chunk(ggml_type_of(rows.type), noise(cells * rows.dim).data(), bytes.data(), 0, cells, rows.dim,
                            nullptr);
        return bytes;
    }

    KvRows uploaded(KvRows rows, const std::vector<char> & bytes) {
        rows.data = upload(bytes);
        rows.head_stride = rows.cell_stride = rows.head_bytes;
        return rows;
    }

    static Rows on_host(const KvRows & rows, const std::vector<char> & bytes) {
        const auto stride = static_cast<size_t>(rows.head_bytes);
        return {
            bytes.data(), stride, stride, stride, rows.dim, Rows::Type::other, converter_of(ggml_type_of(rows.type))};
    }

    std::minstd_rand random_{1}; // NOLINT(bugprone-random-generator-seed): the same case each time
    std::vector<Memory> memory_;
    Arguments a_{};
    std::vector<float> expected_;
};

// The two kernels share the tables and the merge, so the plain kernel is no fallback until it has passed too.
bool tensor_kernel_is_right(int32_t device, const KvRows & k, const KvRows & v) {
    const DeviceGuard device_guard(device);
    TestBatch batch(describe(device).architecture, k, v);
    const std::string fault = batch.fault_of(Kernel::tensor);
    if (fault.empty()) {
        return true;
    }
    const std::string place = "on CUDA device " + std::to_string(device);
    if (const std::string plain_fault = batch.fault_of(Kernel::plain); !plain_fault.empty()) {
        fail(GGML_PAGED_UNSUPPORTED, place, " both kernels failed their self-check: one ", plain_fault,
             ". This is a bug: please report it");
    }
    warn_once(place + " the tensor-core kernel " + fault + ", so it is not used. This is a bug: please report it");
    return false;
}

} // namespace

bool tensor_kernel_passes_self_check(int32_t device, const KvRows & k, const KvRows & v) {
    static std::mutex mutex;
    static std::map<std::tuple<int32_t, Type, int32_t, Type, int32_t>, bool> verdicts;
    const std::scoped_lock lock(mutex);
    const auto key = std::tuple(device, k.type, k.dim, v.type, v.dim);
    if (verdicts.count(key) == 0) {
        verdicts.emplace(key, tensor_kernel_is_right(device, k, v));
    }
    return verdicts.at(key);
}

} // namespace ggml_paged::gpu
