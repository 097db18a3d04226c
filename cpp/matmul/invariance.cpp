#include "cpp/matmul/invariance.h"

#include "cpp/common/ggml_cpu.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

namespace ggml_paged {
namespace {

// Whole tiles of 32, 16, 8 and 4, and a rest.
constexpr int64_t all_rows = 39;

// Every other row lies halfway between the steps of 8 bits, where two ways to quantise it would part.
std::vector<float> telling_rows(int64_t dim) {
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
    Trial(const ggml_tensor & node, MatmulStrategy way)
        : op_(node.op), way_(way), weights_(*node.src[0]), x_(telling_rows(weights_.ne[0])) {
        weights_.op = GGML_OP_NONE;
        weights_.buffer = buffer_of(weights_);
        std::fill(std::begin(weights_.src), std::end(weights_.src), nullptr);
        if (op_ == GGML_OP_MUL_MAT) {
            weights_.ne[2] = weights_.ne[3] = 1;
        }
    }

    // Experts all go to the first.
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
        set_strategy(way_, *node, room_);
        ggml_cgraph * graph = ggml_new_graph_custom(ctx, 4, false);
        ggml_build_forward_expand(graph, node);
        backend_.compute(graph, threads);
        return result;
    }

private:
    GgmlCpu backend_;
    ggml_op op_;
    MatmulStrategy way_;
    ggml_tensor weights_;
    std::vector<float> x_;
    FloatBuffer room_;
};

} // namespace

bool is_invariant(const ggml_tensor & node, MatmulStrategy way, int32_t threads) {
    struct Part {
        int64_t first;
        int64_t rows;
        int32_t threads;
    };
    const Part parts[] = {{0, 1, 1},       {1, 1, 3},  {38, 1, threads}, {2, 2, 2},
                          {4, 3, threads}, {34, 4, 3}, {7, 8, threads},  {15, 16, threads}};
    Trial trial(node, way);
    const std::vector<float> whole = trial.multiply(0, all_rows, threads);
    return std::all_of(std::begin(parts), std::end(parts), [&](const Part & part) {
        const std::vector<float> some = trial.multiply(part.first, part.rows, part.threads);
        return std::memcmp(some.data(), &whole[part.first * node.ne[0]], some.size() * sizeof(float)) == 0;
    });
}

} // namespace ggml_paged
