// Tests at run time whether a strategy is batch-invariant. Which of ggml's kernels agree with each other depends on the
// CPU and on the build, so it cannot be known in advance.
#include "cpp/matmul/strategy.h"
#include "cpp/matmul/trial.h"

#include <cmath>
#include <cstring>
#include <random>

namespace ggml_paged {
namespace {

// 39 rows make whole tiles of 32, 16, 8 or 4 rows, and leave a remainder after each of those sizes.
constexpr int64_t all_rows = 39;

// Returns rows that expose differences in rounding. In every second row the values lie halfway between two 8-bit steps,
// where two methods of quantising would disagree.
std::vector<float> trial_rows(int64_t dim) {
    std::mt19937 random; // NOLINT(bugprone-random-generator-seed): the same trial at each start
    std::uniform_real_distribution<float> uniform(-127, 127);
    std::vector<float> x;
    for (int64_t row = 0; row < all_rows; ++row) {
        const float step = 0.02F + uniform(random) / 1e4F;
        for (int64_t i = 0; i < dim; ++i) {
            const float halfway = i % 32 == 0 ? 127 : std::floor(uniform(random) * 0.99F) + 0.5F;
            x.push_back(step * (row % 2 == 0 ? uniform(random) : halfway));
        }
    }
    return x;
}

} // namespace

bool is_invariant(const ggml_tensor & node, MatmulStrategy strategy, int32_t threads) {
    struct SubBatch {
        int64_t first;
        int64_t rows;
        int32_t threads;
    };
    const SubBatch sub_batches[] = {{0, 1, 1},       {1, 1, 3},  {38, 1, threads}, {2, 2, 2},
                                    {4, 3, threads}, {34, 4, 3}, {7, 8, threads},  {15, 16, threads}};
    const ggml_tensor & weights = *node.src[0];
    std::vector<float> x = trial_rows(weights.ne[0]);
    FloatBuffer scratch;
    const auto multiply = [&](const SubBatch & batch) {
        return trial_matmul(node.op, weights, &x[batch.first * weights.ne[0]], batch.rows, batch.threads,
                            [&](ggml_tensor & trial) { set_strategy(strategy, trial, scratch); });
    };
    const std::vector<float> whole = multiply({0, all_rows, threads});
    return std::all_of(std::begin(sub_batches), std::end(sub_batches), [&](const SubBatch & batch) {
        const std::vector<float> some = multiply(batch);
        return std::memcmp(some.data(), &whole[batch.first * node.ne[0]], some.size() * sizeof(float)) == 0;
    });
}

} // namespace ggml_paged
