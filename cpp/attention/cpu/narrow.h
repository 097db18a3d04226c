// Few rows against many keys, as in decode. Memory sets the pace: each byte of K and V is read once for all the rows of
// its head, a chunk of keys is walked across all the task's heads so that reads are contiguous, and the next chunk is
// prefetched meanwhile. The lanes run along the head's dimension.
#pragma once

#include "cpp/attention/cpu/scores.h"

namespace ggml_paged::GGML_PAGED_ISA {

constexpr int chunk_keys = 16;

// One head of a chunk: key i starts at `at[i] + offset`.
template <typename Element>
struct ChunkView {
    const char * const * at;
    size_t offset;

    const Element * key(int32_t i) const { return reinterpret_cast<const Element *>(at[i] + offset); }
};

// The loops below request the next chunk at the pace at which they read this one: a pair of lines for every so many
// vectors.
template <typename Element>
constexpr int vectors_per_pair = 2 * Prefetcher::line_bytes / (lanes * sizeof(Element));

// scores[row][key] = q[row] . k[key], for `rows` rows and a whole chunk.
template <int rows, typename Element>
void score_chunk(const float * q, size_t q_stride, ChunkView<Element> k, int32_t dim, float * scores,
                 Prefetcher & ahead) {
    constexpr int keys = rows == 1 ? 8 : rows == 4 ? 2 : 4;
    constexpr int line_vectors = vectors_per_pair<Element> / 2;
    for (int32_t first = 0; first < chunk_keys; first += keys) {
        const Element * key[keys];
        Vec sums[rows * keys];
        GGML_PAGED_UNROLL
        for (int i = 0; i < rows * keys; ++i) {
            key[i % keys] = k.key(first + i % keys);
            sums[i] = splat(0);
        }
        const auto add_products = [&](size_t d) {
            Vec query[rows];
            GGML_PAGED_UNROLL
            for (int r = 0; r < rows; ++r) {
                query[r] = load(q + r * q_stride + d);
            }
            GGML_PAGED_UNROLL
            for (int t = 0; t < keys; ++t) {
                const Vec x = load(key[t] + d);
                GGML_PAGED_UNROLL
                for (int r = 0; r < rows; ++r) {
                    sums[r * keys + t] = fma(query[r], x, sums[r * keys + t]);
                }
            }
        };
        for (int32_t d = 0; d < dim;) {
            ahead.advance(keys / 2);
            for (const int32_t end = smaller(dim, d + line_vectors * lanes); d < end; d += lanes) {
                add_products(d);
            }
        }
        const auto score = [&](int i) { return scores + i / keys * chunk_keys + first + i % keys; };
        GGML_PAGED_UNROLL
        for (int i = 0; i < rows * keys; i += 4) {
            store_sums(sums[i], sums[i + 1], sums[i + 2], sums[i + 3], score(i), score(i + 2));
        }
    }
}

// values[row][from d on] += sum of weights[row][key] * v[key], for `rows` rows and `width` vectors.
template <int rows, int width, typename Element>
GGML_PAGED_INLINE void add_value_tile(const float * weights, ChunkView<Element> v, int32_t d, float * values,
                                      size_t values_stride, Prefetcher & ahead) {
    constexpr int keys = ceil_div(vectors_per_pair<Element>, width); // between two requests
    Vec sums[rows * width];
    const auto value = [&](int i) { return values + i / width * values_stride + d + i % width * lanes; };
    GGML_PAGED_UNROLL
    for (int i = 0; i < rows * width; ++i) {
        sums[i] = load(value(i));
    }
    for (int32_t first = 0; first < chunk_keys; first += keys) {
        ahead.advance(keys * width / vectors_per_pair<Element>);
        GGML_PAGED_UNROLL
        for (int32_t t = first; t < first + keys; ++t) {
            const Element * key = v.key(t) + d;
            Vec weight[rows];
            GGML_PAGED_UNROLL
            for (int r = 0; r < rows; ++r) {
                weight[r] = splat(weights[r * chunk_keys + t]);
            }
            GGML_PAGED_UNROLL
            for (int w = 0; w < width; ++w) {
                const Vec x = load(key + w * lanes);
                GGML_PAGED_UNROLL
                for (int r = 0; r < rows; ++r) {
                    sums[r * width + w] = fma(weight[r], x, sums[r * width + w]);
                }
            }
        }
    }
    GGML_PAGED_UNROLL
    for (int i = 0; i < rows * width; ++i) {
        store(value(i), sums[i]);
    }
}

template <int rows, typename Element>
void add_values(const float * weights, ChunkView<Element> v, int32_t dim, float * values, size_t values_stride,
                Prefetcher & ahead) {
    constexpr int width = rows == 1 ? 8 : rows == 4 ? 2 : 4;
    int32_t d = 0;
    for (; d + width * lanes <= dim; d += width * lanes) {
        add_value_tile<rows, width>(weights, v, d, values, values_stride, ahead);
    }
    for (; d < dim; d += lanes) {
        add_value_tile<rows, 1>(weights, v, d, values, values_stride, ahead);
    }
}

template <int count>
struct RowCount {
    static constexpr int value = count;
};

// Calls visit(first row, RowCount) for groups of at most 4 rows, which is as many as the registers hold.
template <typename Visit>
void for_row_groups(int32_t rows, const Visit & visit) {
    for (int32_t first = 0; first < rows;) {
        const int32_t left = rows - first;
        const int32_t count = left > 4 ? (left % 4 == 0 ? 4 : 3) : left;
        switch (count) {
            case 1: visit(first, RowCount<1>()); break;
            case 2: visit(first, RowCount<2>()); break;
            case 3: visit(first, RowCount<3>()); break;
            default: visit(first, RowCount<4>());
        }
        first += count;
    }
}

class NarrowTask {
public:
    struct Buffers {
        Buffers(const Shape & shape, Arena & arena)
            : q(arena.take(padded(shape.k_dim) * wide_task_rows * shape.kv_heads)),
              sums(arena.take(size_t{lanes} * wide_task_rows * shape.kv_heads)),
              scores(arena.take(size_t{chunk_keys} * wide_task_rows * shape.kv_heads)),
              converted(arena.take(chunk_keys * padded(shape.k_dim > shape.v_dim ? shape.k_dim : shape.v_dim))) {}

        float * q;         // [KV head][row][k_dim]
        float * sums;      // [KV head][row][lanes]: of the weights, added across the lanes only at the end
        float * scores;    // [KV head][row][chunk_keys]
        float * converted; // [chunk_keys][dim], for types that cannot be loaded in place
    };

    NarrowTask(const Shape & shape, const Operands & operands, const Task & task, Arena & arena, float * states)
        : operands_(operands), task_(task), rows_(shape, operands, task), buffers_(shape, arena), states_(states),
          q_stride_(padded(shape.k_dim)), state_stride_(state_floats(shape)),
          all_rows_(static_cast<size_t>(rows_.count()) * (task.head_end - task.head_begin)) {}

    void run() {
        start();
        for_each_keys<chunk_keys>(task_, [&](const Chunk & chunk, const Chunk & next) {
            score(chunk, next);
            weigh(chunk);
            accumulate(chunk, next);
        });
        finish();
    }

private:
    using Chunk = Keys<chunk_keys>;

    void start() {
        fill(buffers_.q, all_rows_ * q_stride_, 0);
        fill(buffers_.sums, all_rows_ * lanes, 0);
        fill(states_, all_rows_ * state_stride_, 0);
        size_t i = 0;
        for (int32_t kv_head = task_.head_begin; kv_head < task_.head_end; ++kv_head) {
            for (int32_t row = 0; row < rows_.count(); ++row, ++i) {
                rows_.read_q(row, kv_head, buffers_.q + i * q_stride_, 1);
                states_[i * state_stride_ + state_max] = no_score;
            }
        }
    }

    // Calls visit(index among all rows, RowCount, ChunkView, prefetcher) for each head and group of rows.
    template <typename Visit>
    void walk(const Rows & source, const Chunk & chunk, const Chunk & next, const Visit & visit) {
        const int32_t rows = rows_.count();
        const bool halves = loads_in_place(source, Rows::Type::f16);
        const bool in_place = halves || loads_in_place(source, Rows::Type::f32);
        const char * at[chunk_keys];
        for (int32_t i = 0; i < chunk_keys; ++i) {
            at[i] = in_place ? address_of(source, chunk.slots[i], 0)
                             : reinterpret_cast<const char *>(buffers_.converted + i * padded(source.dim));
        }
        Prefetcher ahead(source, task_, next);

        size_t base = 0;
        for (int32_t kv_head = task_.head_begin; kv_head < task_.head_end; ++kv_head, base += rows) {
            if (!in_place) {
                convert(source, chunk.slots, chunk_keys, kv_head, buffers_.converted, padded(source.dim));
            }
            const size_t offset = in_place ? kv_head * source.head_stride : 0;
            for_row_groups(rows, [&](int32_t first, auto count) {
                if (halves) {
                    visit(base + first, count, ChunkView<uint16_t>{at, offset}, ahead);
                } else {
                    visit(base + first, count, ChunkView<float>{at, offset}, ahead);
                }
            });
        }
    }

    void score(const Chunk & chunk, const Chunk & next) {
        walk(operands_.k, chunk, next, [&](size_t row, auto count, auto k, Prefetcher & ahead) {
            score_chunk<decltype(count)::value>(buffers_.q + row * q_stride_, q_stride_, k, operands_.k.dim,
                                                buffers_.scores + row * chunk_keys, ahead);
        });
    }

    void accumulate(const Chunk & chunk, const Chunk & next) {
        walk(operands_.v, chunk, next, [&](size_t row, auto count, auto v, Prefetcher & ahead) {
            add_values<decltype(count)::value>(buffers_.scores + row * chunk_keys, v, operands_.v.dim,
                                               states_ + row * state_stride_ + state_values, state_stride_, ahead);
        });
    }

    // Turns the scores into weights, in place.
    void weigh(const Chunk & chunk) {
        if (operands_.softcap != 0) {
            apply_softcap(buffers_.scores, all_rows_ * chunk_keys, operands_.softcap);
        }
        if (!rows_.unmasked(0, rows_.count() - 1, chunk.first, chunk.first + chunk_keys)) {
            float * scores = buffers_.scores;
            for (int32_t kv_head = task_.head_begin; kv_head < task_.head_end; ++kv_head) {
                for (int32_t row = 0; row < rows_.count(); ++row, scores += chunk_keys) {
                    rows_.mask(row, kv_head, chunk, scores, chunk_keys, 1);
                }
            }
        }
        for (size_t row = 0; row < all_rows_; ++row) {
            weigh_row(buffers_.scores + row * chunk_keys, states_ + row * state_stride_, buffers_.sums + row * lanes);
        }
    }

    void weigh_row(float * scores, float * state, float * sums) const {
        Vec top = load(scores);
        for (int i = lanes; i < chunk_keys; i += lanes) {
            top = max(top, load(scores + i));
        }
        // After the first few chunks a new maximum is rare, so the common case does no work across lanes.
        if (any_greater(top, splat(state[state_max]))) {
            raise_max(scores, state, sums);
        }
        const Vec row_max = splat(state[state_max]);
        Vec sum = load(sums);
        for (int i = 0; i < chunk_keys; i += lanes) {
            const Vec weight = exp2(load(scores + i) - row_max);
            store(scores + i, weight);
            sum = sum + weight;
        }
        store(sums, sum);
    }

    void raise_max(const float * scores, float * state, float * sums) const {
        float top = state[state_max];
        for (int i = 0; i < chunk_keys; ++i) {
            top = scores[i] > top ? scores[i] : top;
        }
        const Vec shrink = exp2(splat(state[state_max] - top));
        state[state_max] = top;
        store(sums, load(sums) * shrink);
        for (size_t i = state_values; i < state_stride_; i += lanes) {
            store(state + i, load(state + i) * shrink);
        }
    }

    void finish() {
        for (size_t row = 0; row < all_rows_; ++row) {
            for (int i = 0; i < lanes; ++i) {
                states_[row * state_stride_ + state_sum] += buffers_.sums[row * lanes + i];
            }
        }
    }

    const Operands & operands_;
    const Task & task_;
    TaskRows rows_;
    Buffers buffers_;
    float * states_;
    size_t q_stride_;
    size_t state_stride_;
    size_t all_rows_; // over all the task's heads
};

} // namespace ggml_paged::GGML_PAGED_ISA
