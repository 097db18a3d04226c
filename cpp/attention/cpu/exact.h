// What a wide task needs to give the same bits as a narrow one.
//
// A narrow task's lanes run along a head, and along the keys of a step, so each of its sums is one chain a lane and
// then a sum across the lanes. A wide task makes the same chains, one after another, and adds them in the same order.
// It also takes the same chunks of keys, in the same turns. A hidden key has a weight of 0, which changes no sum.
#pragma once

#include "cpp/attention/cpu/scores.h"
#include "cpp/attention/cpu/streams.h"
#include "cpp/attention/cpu/strips.h"

namespace ggml_paged::GGML_PAGED_ISA {

inline size_t whole_chunk_turn(size_t key) {
    return key % stream_keys * streams + key / stream_keys;
}

// The sum of term(lane), in the order of store_sums.
template <int count = lanes, int first = 0, typename Term>
GGML_PAGED_INLINE Vec sum_like_lanes(const Term & term) {
    if constexpr (count == 1) {
        return term(sum_order[first]);
    } else {
        return sum_like_lanes<count / 2, first>(term) + sum_like_lanes<count / 2, first + count / 2>(term);
    }
}

// scores[key][row] = k[key] . q[..][row], for a strip of keys. A strip fills the registers, so sums wait in memory for
// their neighbours: one for each bit of `done` that is set.
template <int vectors>
GGML_PAGED_APART void score_strip_by_lanes(const float * k, size_t k_stride, const float * q, size_t dim,
                                           float * scores) {
    constexpr int count = strip_of<vectors> * vectors;
    Vec waiting[__builtin_ctz(lanes)][count];
    GGML_PAGED_ROLLED
    for (int done = 0; done < lanes; ++done) {
        Vec sums[count];
        size_t d = sum_order[done];
        // In a head shorter than a vector, K is padded with zeros and q is not.
        add_to_strip<vectors, true>(sums, k + d, k_stride, q + (d < dim ? d : 0) * panel_rows);
        GGML_PAGED_ROLLED
        for (d += lanes; d < dim; d += lanes) {
            add_to_strip<vectors>(sums, k + d, k_stride, q + d * panel_rows);
        }
        int level = 0;
        GGML_PAGED_ROLLED
        for (; (done >> level & 1) != 0; ++level) {
            GGML_PAGED_UNROLL
            for (int n = 0; n < count; ++n) {
                sums[n] = sums[n] + waiting[level][n];
            }
        }
        if (done + 1 < lanes) {
            GGML_PAGED_UNROLL
            for (int n = 0; n < count; ++n) {
                waiting[level][n] = sums[n];
            }
        } else {
            GGML_PAGED_UNROLL
            for (int n = 0; n < count; ++n) {
                store(scores + strip_offset<vectors>(n), sums[n]);
            }
        }
    }
}

// Merges two softmax states. If either saw no key, the result is the other.
struct Fold {
    Fold(Vec old_max, Vec new_max)
        : top(max(old_max, new_max)), old_weight(exp2(old_max - top)), new_weight(exp2(new_max - top)) {}

    Vec operator()(Vec old_sum, Vec new_sum) const { return fma(new_sum, new_weight, old_sum * old_weight); }

    Vec top;
    Vec old_weight;
    Vec new_weight;
};

inline void fold_states(const Shape & shape, float * states, const float * next) {
    for (int32_t row = 0; row < shape.group; ++row, states += state_floats(shape), next += state_floats(shape)) {
        const Fold fold(splat(states[state_max]), splat(next[state_max]));
        states[state_max] = first_lane(fold.top);
        states[state_sum] = first_lane(fold(splat(states[state_sum]), splat(next[state_sum])));
        for (size_t i = state_values; i < state_values + static_cast<size_t>(shape.v_dim); i += lanes) {
            store(states + i, fold(load(states + i), load(next + i)));
        }
    }
}

struct RowStates {
    float * maxes;  // [row]
    float * sums;   // [row]
    float * values; // [panel][dim][panel_rows]
};

// A wide task's parts so far, folded together, and the sums of weights of the part that is open.
class ExactParts {
public:
    ExactParts(size_t rows, size_t dim, Arena & arena)
        : dim_(dim), folded_{arena.take(rows), arena.take(rows), arena.take(rows * dim)},
          lane_sums_(arena.take(rows * lanes)) {}

    const RowStates & folded() const { return folded_; }

    // [lane][the `lanes` rows from `row` on]
    float * lane_sums(size_t row) const { return lane_sums_ + row * lanes; }

    void clear(size_t rows) const {
        fill(folded_.maxes, rows, no_score);
        fill(folded_.sums, rows, 0);
        fill(folded_.values, rows * dim_, 0);
        fill(lane_sums_, rows * lanes, 0);
    }

    // Folds the open part in, and empties it.
    void close(size_t rows, float * maxes, float * values) const {
        for (size_t row = 0; row < rows; row += lanes) {
            const Fold fold(load(folded_.maxes + row), load(maxes + row));
            const Vec sum = sum_like_lanes([&](size_t lane) { return load(lane_sums(row) + lane * lanes); });
            store(folded_.maxes + row, fold.top);
            store(folded_.sums + row, fold(load(folded_.sums + row), sum));
            const size_t first = (row - row % panel_rows) * dim_ + row % panel_rows;
            for (size_t at = first; at < first + dim_ * panel_rows; at += panel_rows) {
                store(folded_.values + at, fold(load(folded_.values + at), load(values + at)));
            }
        }
        fill(maxes, rows, no_score);
        fill(values, rows * dim_, 0);
        fill(lane_sums_, rows * lanes, 0);
    }

private:
    size_t dim_;
    RowStates folded_;
    float * lane_sums_;
};

} // namespace ggml_paged::GGML_PAGED_ISA
