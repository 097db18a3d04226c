#include "cpp/matmul/invariance.h"

#include "cpp/common/ggml_cpu.h"

#include <algorithm>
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

class Trial {
public:
    Trial(const ggml_tensor & node, MatmulStrategy strategy)
        : op_(node.op), strategy_(strategy), weights_(*node.src[0]), x_(trial_rows(weights_.ne[0])) {
        weights_.op = GGML_OP_NONE;
        weights_.buffer = buffer_of(weights_);
        std::fill(std::begin(weights_.src), std::end(weights_.src), nullptr);
        if (op_ == GGML_OP_MUL_MAT) {
            weights_.ne[2] = weights_.ne[3] = 1;
        }
    }

    // Multiplies `rows` of the trial's rows, starting at `first`. For MUL_MAT_ID, every row is routed to expert 0.
    std::vector<float> multiply(int64_t first, int64_t rows, int32_t threads) {
        const ggml_context_ptr context(
            ggml_init({4 * ggml_tensor_overhead() + ggml_graph_overhead_custom(4, false), nullptr, true}));
        ggml_context * ctx = context.get();
        const int64_t dim = weights_.ne[0];
        std::vector<int32_t> experts(rows);
        std::vector<float> result(rows * weights_.ne[1]);
        ggml_tensor * node = nullptr;
        if (op_ == GGML_OP_MUL_MAT) {
            node = ggml_mul_mat(ctx, &weights_, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, dim, rows));
        } else {
            node = ggml_mul_mat_id(ctx, &weights_, ggml_new_tensor_3d(ctx, GGML_TYPE_F32, dim, 1, rows),
                                   ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 1, rows));
            node->src[2]->data = experts.data();
        }
        node->src[1]->data = &x_[first * dim];
        node->data = result.data();
        set_strategy(strategy_, *node, scratch_);
        ggml_cgraph * graph = ggml_new_graph_custom(ctx, 4, false);
        ggml_build_forward_expand(graph, node);
        backend_.compute(graph, threads);
        return result;
    }

private:
    GgmlCpu backend_;
    ggml_op op_;
    MatmulStrategy strategy_;
    ggml_tensor weights_;
    std::vector<float> x_;
    FloatBuffer scratch_;
};

} // namespace

bool is_invariant(const ggml_tensor & node, MatmulStrategy strategy, int32_t threads) {
    struct SubBatch {
        int64_t first;
        int64_t rows;
        int32_t threads;
    };
    const SubBatch sub_batches[] = {{0, 1, 1},       {1, 1, 3},  {38, 1, threads}, {2, 2, 2},
                                    {4, 3, threads}, {34, 4, 3}, {7, 8, threads},  {15, 16, threads}};
    Trial trial(node, strategy);
    const std::vector<float> whole = trial.multiply(0, all_rows, threads);
    return std::all_of(std::begin(sub_batches), std::end(sub_batches), [&](const SubBatch & batch) {
        const std::vector<float> some = trial.multiply(batch.first, batch.rows, batch.threads);
        return std::memcmp(some.data(), &whole[batch.first * node.ne[0]], some.size() * sizeof(float)) == 0;
    });
}

} // namespace ggml_paged
