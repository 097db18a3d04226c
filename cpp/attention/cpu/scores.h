// What the decode and prefill loops share for turning dot products into softmax weights. Scores are kept in base 2, and
// q is multiplied by the scale in advance.
#pragma once

#include "cpp/attention/cpu/keys.h"
#include "cpp/attention/cpu/state.h"
#include "cpp/simd/exponential.h"

namespace ggml_paged::GGML_PAGED_ISA {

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
    return static_cast<float>(std::abs(query.position - position));
}

// TaskRows maps each row of one of a task's KV heads to its query and its query head.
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

    // Returns true if the rows from `first` to `last` need neither a mask nor ALiBi on the keys from `begin` to before
    // `end`.
    bool unmasked(int32_t first, int32_t last, int32_t begin, int32_t end) const {
        return operands_.slopes == nullptr && query(last).key_begin <= begin &&
               smaller(query(first).key_end, task_.key_end) >= end;
    }

    // Returns the row's ALiBi slope in base 2, or 0 if there is no ALiBi.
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
