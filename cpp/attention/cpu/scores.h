// From dot products to softmax weights. Scores are kept in base 2, with the scale folded into q.
#pragma once

#include "cpp/attention/cpu/keys.h"

namespace ggml_paged::GGML_PAGED_ISA {

// 2^x for x <= 0, to 2e-7. Exactly 0 below 2^-100, which keeps subnormals out of the sums.
inline Vec exp2(Vec x) {
    // Adding 1.5 * 2^23 rounds x to an integer in the lowest bits, and the 127 makes that an exponent field.
    const Vec rounder = splat(0x1.8p23F + 127);
    const Vec shifted = x + rounder;
    const Vec fraction = x - (shifted - rounder);
    // A minimax fit of 2^f on [-1/2, 1/2] that is exact at 0.
    Vec power = splat(0.00132647273F);
    power = fma(power, fraction, splat(0.00967151299F));
    power = fma(power, fraction, splat(0.0555073358F));
    power = fma(power, fraction, splat(0.240222424F));
    power = fma(power, fraction, splat(0.693147004F));
    power = fma(power, fraction, splat(1));
    return zero_where_less(power * low_bits_to_exponent(shifted), x, splat(-100));
}

inline void apply_softcap(float * scores, size_t count, float softcap) {
    const Vec cap = splat(softcap * log2_e);
    const Vec to_exponent = splat(-2 / softcap);
    const Vec zero = splat(0);
    const Vec one = splat(1);
    for (size_t i = 0; i < count; i += lanes) {
        const Vec score = load(scores + i);
        const Vec decay = exp2(magnitude(score) * to_exponent);
        const Vec capped = cap * (one - decay) / (one + decay); // cap * tanh(|score| / cap)
        store(scores + i, select_less(score, zero, zero - capped, capped));
    }
}

inline float distance(const Query & query, int32_t position) {
    return static_cast<float>(__builtin_abs(query.position - position));
}

// The rows of one KV head of a task.
class TaskRows {
public:
    TaskRows(const Shape & shape, const Operands & operands, const Task & task)
        : operands_(operands), task_(task), group_(shape.group) {}

    int32_t count() const { return task_.query_count * group_; }
    const Query & query(int32_t row) const { return task_.queries[row / group_]; }

    // Writes the row's q, scaled, to every `stride`th float.
    void read_q(int32_t row, int32_t kv_head, float * to, size_t stride) const {
        const auto * q = reinterpret_cast<const float *>(operands_.q + query(row).row * operands_.q_row_stride +
                                                         head(row, kv_head) * operands_.q_head_stride);
        const float scale = operands_.scale * log2_e;
        for (int32_t d = 0; d < operands_.k.dim; ++d) {
            to[d * stride] = q[d] * scale;
        }
    }

    // Whether the rows from `first` to `last` need no mask on keys from `begin` to before `end`.
    bool unmasked(int32_t first, int32_t last, int32_t begin, int32_t end) const {
        return operands_.slopes == nullptr && query(last).key_begin <= begin &&
               smaller(query(first).key_end, task_.key_end) >= end;
    }

    // ALiBi's, or 0.
    float slope(int32_t row, int32_t kv_head) const {
        return operands_.slopes != nullptr ? operands_.slopes[head(row, kv_head)] * log2_e : 0;
    }

private:
    int32_t head(int32_t row, int32_t kv_head) const { return kv_head * group_ + row % group_; }

    const Operands & operands_;
    const Task & task_;
    int32_t group_;
};

} // namespace ggml_paged::GGML_PAGED_ISA
