#include "cpp/attention/reference.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace ggml_paged {
namespace {

const float * read_row(const Rows & rows, int32_t cell, int32_t kv_head, float * buffer) {
    rows.to_float(rows.data + cell * rows.cell_stride + kv_head * rows.head_stride, buffer, rows.dim);
    return buffer;
}

template <typename Visit>
void for_each_visible_key(const Shape & shape, const Query & query, Runs runs, const Visit & visit) {
    for (const ggml_paged_run & run : runs) {
        for (int32_t i = 0; i < run.length; ++i) {
            const int32_t distance = query.position - (run.position + i);
            const bool same_chunk =
                shape.chunk == 0 || (run.position + i) / shape.chunk == query.position / shape.chunk;
            if ((!shape.causal || distance >= 0) && (shape.window == 0 || distance < shape.window) && same_chunk) {
                visit(run.slot + i, distance);
            }
        }
    }
}

void attend(const Shape & shape, const Operands & operands, const Query & query, Runs runs, int32_t head,
            float * buffer) {
    const int32_t kv_head = head / shape.group;
    const auto * q =
        reinterpret_cast<const float *>(operands.q + query.row * operands.q_row_stride + head * operands.q_head_stride);

    const auto score_of = [&](int32_t cell, int32_t distance) {
        const float * k = read_row(operands.k, cell, kv_head, buffer);
        double score = 0;
        for (int32_t d = 0; d < shape.k_dim; ++d) {
            score += double{q[d]} * k[d];
        }
        score *= operands.scale;
        if (operands.softcap != 0) {
            score = operands.softcap * std::tanh(score / operands.softcap);
        }
        if (operands.slopes != nullptr) {
            score -= double{operands.slopes[head]} * std::abs(distance);
        }
        return score;
    };

    const double sink = operands.sinks != nullptr ? operands.sinks[head] : -HUGE_VAL;
    double max = std::max<double>(sink, no_score);
    for_each_visible_key(shape, query, runs,
                         [&](int32_t cell, int32_t distance) { max = std::max(max, score_of(cell, distance)); });

    double sum = std::exp(sink - max);
    std::array<double, max_head_dim> values{};
    for_each_visible_key(shape, query, runs, [&](int32_t cell, int32_t distance) {
        const double weight = std::exp(score_of(cell, distance) - max);
        const float * v = read_row(operands.v, cell, kv_head, buffer);
        sum += weight;
        for (int32_t d = 0; d < shape.v_dim; ++d) {
            values[d] += weight * v[d];
        }
    });

    float * out = operands.result + (static_cast<size_t>(query.row) * shape.heads + head) * shape.v_dim;
    for (int32_t d = 0; d < shape.v_dim; ++d) {
        out[d] = sum == 0 ? 0.0F : static_cast<float>(values[d] / sum);
    }
}

} // namespace

void reference_attention(const Shape & shape, const Operands & operands, const Sequences & sequences, int32_t thread,
                         int32_t threads) {
    std::array<float, max_head_dim> buffer;
    for (size_t i = thread; i < sequences.queries().size(); i += threads) {
        const Query & query = sequences.queries()[i];
        for (int32_t head = 0; head < shape.heads; ++head) {
            attend(shape, operands, query, sequences.runs(query.sequence), head, buffer.data());
        }
    }
}

} // namespace ggml_paged
