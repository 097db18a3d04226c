// What a prefill task needs in exact mode to give the same bits as a decode task.
//
// A decode task's lanes run along a head, or along the keys of a step, so each of its sums is one chain of additions
// for each lane, followed by a sum across the lanes. A prefill task computes the same chains one after another, and
// adds them in the same order. It also takes the same chunks of keys, in the same order of reading. A masked key has a
// weight of 0, which changes no sum.
#pragma once

#include "cpp/attention/cpu/scores.h"
#include "cpp/attention/cpu/streams.h"
#include "cpp/attention/cpu/strips.h"
#include "cpp/simd/arena.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Returns a key's place in the order in which a decode task reads a whole chunk.
inline size_t read_index_of(size_t key) {
    return key % stream_keys * streams + key / stream_keys;
}

// Returns the sum of term(lane) over the lanes, added in the order of store_sums.
template <int count = lanes, int first = 0, typename Term>
GGML_PAGED_INLINE Vec sum_like_lanes(const Term & term) {
    if constexpr (count == 1) {
        return term(sum_order[first]);
    } else {
        return sum_like_lanes<count / 2, first>(term) + sum_like_lanes<count / 2, first + count / 2>(term);
    }
}

// Computes scores[key][row] = k[key] . q[..][row] for a strip of keys, one lane's chain at a time. A strip fills the
// registers, so finished chains wait in memory until they can be added pairwise: `waiting` holds one partial sum for
// each bit of `done` that is set.
template <int vectors>
GGML_PAGED_NOINLINE void score_strip_by_lanes(const float * k, size_t k_stride, const float * q, size_t dim,
                                              float * scores) {
    constexpr int count = strip_of<vectors> * vectors;
    Vec waiting[trailing_zeros(lanes)][count];
    GGML_PAGED_NO_UNROLL
    for (int done = 0; done < lanes; ++done) {
        Vec sums[count];
        size_t d = sum_order[done];
        // In a head shorter than a vector, K is padded with zeros and q is not.
        add_to_strip<vectors, true>(sums, k + d, k_stride, q + (d < dim ? d : 0) * panel_rows);
        GGML_PAGED_NO_UNROLL
        for (d += lanes; d < dim; d += lanes) {
            add_to_strip<vectors>(sums, k + d, k_stride, q + d * panel_rows);
        }
        int level = 0;
        GGML_PAGED_NO_UNROLL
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

// Merges two softmax states. If one state saw no key, the result equals the other state.
struct StateMerge {
    StateMerge(Vec old_max, Vec new_max)
        : top(max(old_max, new_max)), old_weight(exp2(old_max - top)), new_weight(exp2(new_max - top)) {}

    Vec operator()(Vec old_sum, Vec new_sum) const { return fma(new_sum, new_weight, old_sum * old_weight); }

    Vec top;
    Vec old_weight;
    Vec new_weight;
};

inline void merge_states(const Shape & shape, float * states, const float * next) {
    for (int32_t row = 0; row < shape.group; ++row, states += state_floats(shape), next += state_floats(shape)) {
        const StateMerge merge(splat(states[state_max]), splat(next[state_max]));
        states[state_max] = first_lane(merge.top);
        states[state_sum] = first_lane(merge(splat(states[state_sum]), splat(next[state_sum])));
        for (size_t i = state_values; i < state_values + static_cast<size_t>(shape.v_dim); i += lanes) {
            store(states + i, merge(load(states + i), load(next + i)));
        }
    }
}

struct RowStates {
    float * maxes;  // [row]
    float * sums;   // [row]
    float * values; // [panel][dim][panel_rows]
};

// Holds the merged state of the splits that a prefill task has finished, and the sums of the weights in its current
// split.
class ExactSplits {
public:
    ExactSplits(size_t rows, size_t dim, Arena & arena)
        : dim_(dim), merged_{arena.take(rows), arena.take(rows), arena.take(rows * dim)},
          lane_sums_(arena.take(rows * lanes)) {}

    const RowStates & merged() const { return merged_; }

    // Returns the current split's sums of weights for the `lanes` rows from `row` on, as [lane][row].
    float * lane_sums(size_t row) const { return lane_sums_ + row * lanes; }

    void clear(size_t rows) const {
        fill(merged_.maxes, rows, no_score);
        fill(merged_.sums, rows, 0);
        fill(merged_.values, rows * dim_, 0);
        fill(lane_sums_, rows * lanes, 0);
    }

    // Merges the current split into the finished splits, and resets `maxes` and `values` for the next split.
    void close(size_t rows, float * maxes, float * values) const {
        for (size_t row = 0; row < rows; row += lanes) {
            const StateMerge merge(load(merged_.maxes + row), load(maxes + row));
            const Vec sum = sum_like_lanes([&](size_t lane) { return load(lane_sums(row) + lane * lanes); });
            store(merged_.maxes + row, merge.top);
            store(merged_.sums + row, merge(load(merged_.sums + row), sum));
            const size_t first = (row - row % panel_rows) * dim_ + row % panel_rows;
            for (size_t at = first; at < first + dim_ * panel_rows; at += panel_rows) {
                store(merged_.values + at, merge(load(merged_.values + at), load(values + at)));
            }
        }
        fill(maxes, rows, no_score);
        fill(values, rows * dim_, 0);
        fill(lane_sums_, rows * lanes, 0);
    }

private:
    size_t dim_;
    RowStates merged_;
    float * lane_sums_;
};

} // namespace ggml_paged::GGML_PAGED_ISA
