// Compares each kernel with the reference, without ggml, so that test_kernel_builds.py can build it in seconds for
// another processor or under a sanitizer. Prints the name of each kernel that agrees.
#include "cpp/attention/cpu_plan.h"
#include "cpp/attention/kernels.h"
#include "harness.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

using namespace ggml_paged;

namespace {

constexpr int32_t block_size = 16;
constexpr int32_t threads = 3;

// Tokens and queries of each sequence.
constexpr int32_t lengths[][2] = {{1, 1}, {17, 7}, {70, 33}, {65, 2}, {700, 1}};

// Finite values only.
void halves_to_floats(const void * from, float * to, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
        const int bits = static_cast<const uint16_t *>(from)[i];
        const int exponent = bits >> 10 & 31;
        const auto digits = static_cast<float>((bits & 1023) + (exponent > 0 ? 1024 : 0));
        to[i] = std::ldexp(bits & 0x8000 ? -digits : digits, std::max(exponent, 1) - 25);
    }
}

class Case {
public:
    Case(int32_t group, int32_t dim, bool options) : options_(options) {
        params_.kv_heads = 2;
        params_.heads = 2 * group;
        params_.k_dim = params_.v_dim = dim;
        params_.window = options ? 600 : 0;
        params_.threads = threads;
        params_.causal = true;
        make_batch();
        q_.resize(static_cast<size_t>(params_.queries) * params_.heads * dim);
        std::generate(q_.begin(), q_.end(), [&] { return std::normal_distribution<float>(0, 4)(random_); });
        for (std::vector<uint16_t> * pool : {&k_, &v_}) {
            pool->resize(static_cast<size_t>(params_.slots) * params_.kv_heads * dim);
            std::generate(pool->begin(), pool->end(), [&] { return random_() & 0xbbff; }); // under 1 in size
        }
    }

    std::vector<float> run(const char * kernel) {
        params_.kernel = kernel;
        CpuPlan plan(params_);
        plan.set({static_cast<int32_t>(run_counts_.size()), run_counts_.data(), runs_.data(), params_.queries,
                  sequences_.data(), positions_.data()});

        const std::vector<float> per_head(params_.heads, 0.02F);
        std::vector<float> result(q_.size(), NAN);
        Operands operands{};
        operands.q = reinterpret_cast<const char *>(q_.data());
        operands.q_head_stride = sizeof(float) * params_.k_dim;
        operands.q_row_stride = operands.q_head_stride * params_.heads;
        operands.k = rows_of(k_);
        operands.v = rows_of(v_);
        operands.scale = 0.3F;
        operands.softcap = options_ ? 5 : 0;
        operands.slopes = operands.sinks = options_ ? per_head.data() : nullptr;
        operands.result = result.data();

        std::vector<std::thread> workers(threads);
        for (int32_t i = 0; i < threads; ++i) {
            workers[i] = std::thread([&, i] { plan.run(operands, i, threads); });
        }
        for (std::thread & worker : workers) {
            worker.join();
        }
        return result;
    }

private:
    void make_batch() {
        std::vector<int32_t> blocks(57);
        std::iota(blocks.begin(), blocks.end(), 0);
        std::shuffle(blocks.begin(), blocks.end(), random_);
        params_.slots = static_cast<int32_t>(blocks.size()) * block_size;
        for (const auto & [tokens, queries] : lengths) {
            for (int32_t i = tokens - queries; i < tokens; ++i) {
                sequences_.push_back(static_cast<int32_t>(run_counts_.size()));
                positions_.push_back(i);
            }
            run_counts_.push_back(0);
            for (int32_t i = 0; i < tokens; i += block_size, ++run_counts_.back()) {
                runs_.push_back({blocks.at(runs_.size()) * block_size, std::min(block_size, tokens - i), i});
            }
        }
        params_.queries = static_cast<int32_t>(positions_.size());
    }

    Rows rows_of(const std::vector<uint16_t> & pool) const {
        const size_t head_bytes = sizeof(uint16_t) * params_.k_dim;
        return {reinterpret_cast<const char *>(pool.data()),
                head_bytes,
                head_bytes * params_.kv_heads,
                head_bytes,
                params_.k_dim,
                Rows::Type::f16,
                halves_to_floats};
    }

    bool options_;
    std::mt19937 random_{1};
    ggml_paged_plan_params params_{};
    std::vector<int32_t> run_counts_, sequences_, positions_;
    std::vector<ggml_paged_run> runs_;
    std::vector<float> q_;
    std::vector<uint16_t> k_, v_;
};

} // namespace

int main() {
    for (const int32_t group : {1, 2, 3, 4, 7, 13}) {
        for (const int32_t dim : {20, 72}) {
            for (const bool options : {false, true}) {
                Case test(group, dim, options);
                const std::vector<float> expected = test.run("reference");
                for (const Kernel & kernel : available_kernels()) {
                    const std::vector<float> actual = kernel.run != nullptr ? test.run(kernel.name) : expected;
                    for (size_t i = 0; i < actual.size(); ++i) {
                        CHECK(std::abs(actual[i] - expected[i]) < 1e-5F);
                    }
                }
            }
        }
    }
    for (const Kernel & kernel : available_kernels()) {
        puts(kernel.name);
    }
    return 0;
}
