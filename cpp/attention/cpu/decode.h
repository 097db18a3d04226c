// The decode loop: a few rows against many keys, with an online softmax. It is memory-bound, so each byte of K and V is
// read once for all the rows of its KV head. A step goes across all of the task's KV heads, so that each stream is read
// in address order.
#pragma once

#include "cpp/attention/cpu/scores.h"
#include "cpp/attention/cpu/steps.h"
#include "cpp/simd/arena.h"

namespace ggml_paged::GGML_PAGED_ISA {

class DecodeTask {
public:
    // In these buffers, [row] runs over all of the task's KV heads: it is [KV head][row of the head].
    struct Buffers {
        Buffers(const Shape & shape, Arena & arena)
            : rows(size_t{prefill_task_rows} * shape.kv_heads), k_groups(ceil_div(shape.k_dim, group_values)),
              v_groups(ceil_div(shape.v_dim, group_values)), q(arena.take_vectors(rows * k_groups * group_vectors)),
              q_integers(arena.take_groups(rows * k_groups)), q_units(arena.take(rows)),
              values(arena.take_vectors(rows * v_groups * group_vectors)), maxes(arena.take(rows)),
              sums(arena.take_vectors(rows)), scores(arena.take(rows * chunk_keys)),
              scaled(arena.take(v_groups * most_float_rows * step_keys)),
              converted(arena.take((k_groups > v_groups ? k_groups : v_groups) * group_values * step_keys)) {}

        size_t rows;
        size_t k_groups;
        size_t v_groups;
        Vec * q;            // [KV head], each Grouped
        Group * q_integers; // [KV head][group][row of the head], for a quantised K
        float * q_units;    // [row]: the value of 1 in q_integers
        Vec * values;       // [KV head], each Grouped
        float * maxes;      // [row]
        Vec * sums;         // [row]: the weights' sum, added across the lanes only at the end
        float * scores;     // [step][row][step_keys]
        float * scaled;     // see add_value_step
        float * converted;  // [step_keys][dim], for types that have no format
    };

    DecodeTask(const Shape & shape, const Operands & operands, const Task & task, Arena & arena, float * states)
        : shape_(shape), operands_(operands), task_(task), rows_(shape, operands, task), buffers_(shape, arena),
          states_(states), head_rows_(rows_.count()), all_rows_(head_rows_ * (task.head_end - task.head_begin)),
          float_tiles_(rows_.count()), integer_tiles_(rows_.count()) {}

    void run() {
        Streams k(operands_.k, task_);
        Streams v(operands_.v, task_);
        start();
        for_each_keys<chunk_keys>(shape_, task_, [&](const Chunk & chunk, const Chunk & next) {
            if (chunk.first <= task_.key_begin) {
                k.point_at(chunk);
            }
            v.point_at(chunk);
            score(k, v);
            weigh(chunk);
            k.point_at(next);
            accumulate(v, k);
        });
        finish();
    }

private:
    // `head` is the first row of a KV head.
    Grouped grouped(Vec * buffer, size_t groups, size_t head) const {
        return {buffer + head * groups * group_vectors, head_rows_ * group_vectors};
    }
    Grouped q_of(size_t head) const { return grouped(buffers_.q, buffers_.k_groups, head); }
    Grouped values_of(size_t head) const { return grouped(buffers_.values, buffers_.v_groups, head); }
    Group * q_integers_of(size_t head) const { return buffers_.q_integers + head * buffers_.k_groups; }

    // Calls visit(KV head, that head's first row, row within the head) for each row.
    template <typename Visit>
    void for_each_row(const Visit & visit) const {
        size_t head = 0;
        for (int32_t kv_head = task_.head_begin; kv_head < task_.head_end; ++kv_head, head += head_rows_) {
            for (int32_t row = 0; row < rows_.count(); ++row) {
                visit(kv_head, head, row);
            }
        }
    }

    // Works as with_format() does, except that exact mode reads a quantised type as floats, because integers would
    // round differently from a prefill task.
    template <typename Visit>
    bool with_fitting_format(const Rows & rows, const Visit & visit) const {
        return with_format(rows, [&](auto format) {
            if constexpr (decltype(format)::quantised) {
                if (shape_.exact) {
                    visit(Scaled<decltype(format)>());
                    return;
                }
            }
            visit(format);
        });
    }

    void start() {
        bool quantised = false;
        with_fitting_format(operands_.k, [&](auto format) { quantised = decltype(format)::quantised; });
        float * const q = buffers_.converted;
        fill(q, buffers_.k_groups * group_values, 0);
        fill(reinterpret_cast<float *>(buffers_.values), all_rows_ * buffers_.v_groups * group_values, 0);
        for_each_row([&](int32_t kv_head, size_t head, int32_t row) {
            buffers_.maxes[head + row] = no_score;
            buffers_.sums[head + row] = splat(0);
            rows_.read_q(row, kv_head, q, 1);
            if (quantised) {
                buffers_.q_units[head + row] = round_q(q, q_integers_of(head) + row);
                return;
            }
            for (size_t i = 0; i < buffers_.k_groups * group_vectors; ++i) {
                q_of(head).from_row(row)[i] = load(q + i * lanes);
            }
        });
    }

    // Rounds q to 16-bit integers, where stock ggml rounds it to 8 bits. Returns the value that 1 stands for, which is
    // NaN unless all of q is finite.
    float round_q(const float * q, Group * to) const {
        Vec top = splat(0x1p-100F);
        Vec zero = splat(0);
        for (int32_t d = 0; d < shape_.k_dim; d += lanes) {
            top = max(top, magnitude(load(q + d)));
            zero = fma(load(q + d), zero, zero);
        }
        const float unit = first_lane(max_across(top)) / INT16_MAX;
        for (size_t group = 0; group < buffers_.k_groups; ++group) {
            to[group * head_rows_] = round_to_group(q + group * group_values, splat(1 / unit));
        }
        return unit + sum_across(zero);
    }

    // Calls visit(format, one KV head of the step's keys, the head size, the head's first row, the head's scores) for
    // each step and KV head. Shortly before the end, it starts to prefetch `next`.
    template <typename Visit>
    void walk(const Streams & source, const Streams & next, const Visit & visit) const {
        const Rows & rows = source.rows();
        const auto each_head = [&](const auto & visit_head) {
            for (int32_t read_index = 0; read_index < source.reads(); read_index += step_keys) {
                if (source.reads() - read_index == 2 * step_keys) {
                    next.prefetch();
                }
                Heads heads = source.step(read_index);
                for (size_t head = 0; head < all_rows_; head += head_rows_, heads.offset += rows.head_stride) {
                    visit_head(heads, head, buffers_.scores + read_index * all_rows_ + head * step_keys);
                }
            }
        };
        const bool in_place = with_fitting_format(rows, [&](auto format) {
            each_head([&](Heads heads, size_t head, float * scores) { visit(format, heads, rows.dim, head, scores); });
        });
        if (in_place) {
            return;
        }
        const size_t dim = round_up(rows.dim, dim_multiple);
        const char * converted[step_keys];
        for (size_t key = 0; key < step_keys; ++key) {
            converted[key] = reinterpret_cast<const char *>(buffers_.converted + key * dim);
        }
        each_head([&](Heads heads, size_t head, float * scores) {
            convert(rows, heads, step_keys, buffers_.converted, dim);
            visit(F32(), Heads{converted, 0}, dim, head, scores);
        });
    }

    GGML_PAGED_NOINLINE void score(const Streams & k, const Streams & next) const {
        walk(k, next, [&](auto format, Heads heads, size_t dim, size_t head, float * scores) {
            using Format = decltype(format);
            if constexpr (Format::quantised) {
                integer_tiles_.each([&](size_t row, auto count) {
                    score_step_in_integers<Format, decltype(count)::value>(q_integers_of(head) + row, head_rows_, heads,
                                                                           dim, scores + row * step_keys);
                });
                for (size_t i = 0; i < head_rows_ * step_keys; i += lanes) {
                    store(scores + i, load(scores + i) * splat(buffers_.q_units[head + i / step_keys]));
                }
            } else {
                float_tiles_.each([&](size_t row, auto count) {
                    score_step<Format, decltype(count)::value>(q_of(head).from_row(row), heads, dim,
                                                               scores + row * step_keys);
                });
            }
        });
    }

    GGML_PAGED_NOINLINE void accumulate(const Streams & v, const Streams & next) const {
        walk(v, next, [&](auto format, Heads heads, size_t dim, size_t head, const float * weights) {
            float_tiles_.each([&](size_t row, auto count) {
                add_value_step<decltype(format), decltype(count)::value>(
                    weights + row * step_keys, heads, dim, values_of(head).from_row(row), buffers_.scaled);
            });
        });
    }

    // Turns the scores into weights, in place.
    GGML_PAGED_NOINLINE void weigh(const Chunk & chunk) const {
        const int32_t reads = reads_of(chunk);
        if (operands_.softcap != 0) {
            apply_softcap(buffers_.scores, all_rows_ * reads, operands_.softcap);
        }
        if (!rows_.unmasked(0, rows_.count() - 1, chunk.first, chunk.first + reads)) {
            mask(chunk);
        }
        for_each_row([&](int32_t, size_t head, int32_t row) { weigh_row(head, row, reads); });
    }

    // Adds ALiBi to the scores, and masks the keys that a query may not attend to. PrefillTask has a separate mask,
    // because a row's scores fill whole vectors here, and lie in one lane of many vectors there.
    void mask(const Chunk & chunk) const {
        float indices[chunk_keys];
        int32_t positions[chunk_keys];
        for_each_read(chunk, [&](int32_t read_index, int32_t i) {
            indices[read_index] = static_cast<float>(i);
            positions[read_index] = chunk.positions[i];
        });
        for_each_row([&](int32_t kv_head, size_t head, int32_t row) {
            const Query & query = rows_.query(row);
            const Vec first = splat(static_cast<float>(clamped(query.key_begin - chunk.first, chunk.count)));
            const Vec last = splat(static_cast<float>(clamped(query.key_end - chunk.first, chunk.count) - 1));
            const float slope = rows_.slope(row, kv_head);
            for (int32_t read_index = 0; read_index < reads_of(chunk); read_index += step_keys) {
                float * scores = buffers_.scores + read_index * all_rows_ + (head + row) * step_keys;
                if (slope != 0) {
                    for (int32_t i = 0; i < step_keys; ++i) {
                        scores[i] -= slope * distance(query, positions[read_index + i]);
                    }
                }
                for (int32_t i = 0; i < step_keys; i += lanes) {
                    const Vec index = load(indices + read_index + i);
                    const Vec from_first = select_less(index, first, splat(minus_infinity), load(scores + i));
                    store(scores + i, select_less(last, index, splat(minus_infinity), from_first));
                }
            }
        });
    }

    // Takes one step of the online softmax. If the row's maximum has risen, its earlier sums are scaled down first.
    void weigh_row(size_t head, int32_t row, int32_t reads) const {
        float * const scores = buffers_.scores + (head + row) * step_keys;
        const size_t stride = all_rows_ * step_keys;
        const size_t end = all_rows_ * reads;
        float & row_max = buffers_.maxes[head + row];
        Vec top = splat(row_max);
        GGML_PAGED_UNROLL_TWICE
        for (size_t at = 0; at < end; at += stride) {
            for (int i = 0; i < step_keys; i += lanes) {
                top = max(top, load(scores + at + i));
            }
        }
        top = max_across(top);
        Vec sum = buffers_.sums[head + row];
        if (first_lane(top) > row_max) {
            const Vec keep = exp2(splat(row_max) - top);
            const Grouped values = values_of(head).from_row(row);
            for (size_t i = 0; i < buffers_.v_groups * group_vectors; ++i) {
                values[i] = values[i] * keep;
            }
            sum = sum * keep;
            row_max = first_lane(top);
        }
        GGML_PAGED_UNROLL_TWICE
        for (size_t at = 0; at < end; at += stride) {
            for (int i = 0; i < step_keys; i += lanes) {
                const Vec weight = exp2(load(scores + at + i) - top);
                store(scores + at + i, weight);
                sum = sum + weight;
            }
        }
        buffers_.sums[head + row] = sum;
    }

    void finish() const {
        for_each_row([&](int32_t, size_t head, int32_t row) {
            float * state = states_ + (head + row) * state_floats(shape_);
            state[state_max] = buffers_.maxes[head + row];
            state[state_sum] = sum_across(buffers_.sums[head + row]);
            for (size_t i = 0; i < padded(shape_.v_dim) / lanes; ++i) {
                store(state + state_values + i * lanes, values_of(head).from_row(row)[i]);
            }
        });
    }

    const Shape & shape_;
    const Operands & operands_;
    const Task & task_;
    TaskRows rows_;
    Buffers buffers_;
    float * states_;
    size_t head_rows_;
    size_t all_rows_;
    RowTiles<most_float_rows> float_tiles_;
    RowTiles<most_integer_rows> integer_tiles_;
};

} // namespace ggml_paged::GGML_PAGED_ISA
