// Many rows of one KV head, as in prefill. Arithmetic sets the pace: a tile of K or V is converted to f32 once, and
// then multiplied with all the rows.
//
// The lanes run along the rows, and K and V are broadcast. So neither is ever transposed, the softmax needs no work
// across lanes, and both products are the same loop.
#pragma once

#include "cpp/attention/cpu/formats.h"
#include "cpp/attention/cpu/prefetcher.h"
#include "cpp/attention/cpu/scores.h"

namespace ggml_paged::GGML_PAGED_ISA {

constexpr int tile_keys = 64;

// The rows are cut into panels. A product keeps a strip of a panel in registers.
constexpr int panel_vectors = 3;
constexpr int panel_rows = panel_vectors * lanes;
constexpr int longest_strip = 8;

template <int vectors>
constexpr int strip_of = longest_strip * vectors <= tile_sums ? longest_strip : longest_strip / 2;

// c[i][row] = (c[i][row] * keep[row], or 0 without `keep`) + sum over j < depth of a(i, j) * b[j][row], for i < strip.
// `b` and `c` are `panel_rows` wide, of which `vectors` are used.
template <int vectors>
void multiply_strip(const float * a, size_t a_i_stride, size_t a_j_stride, const float * b, int32_t depth,
                    const float * keep, float * c) {
    constexpr int strip = strip_of<vectors>;
    Vec sums[strip * vectors];
    const auto out = [&](int n) { return c + n / vectors * panel_rows + n % vectors * lanes; };
    GGML_PAGED_UNROLL
    for (int n = 0; n < strip * vectors; ++n) {
        sums[n] = keep != nullptr ? load(out(n)) * load(keep + n % vectors * lanes) : splat(0);
    }
    GGML_PAGED_UNROLL_TWICE
    for (int32_t j = 0; j < depth; ++j, a += a_j_stride, b += panel_rows) {
        Vec row[vectors];
        GGML_PAGED_UNROLL
        for (int v = 0; v < vectors; ++v) {
            row[v] = load(b + v * lanes);
        }
        GGML_PAGED_UNROLL
        for (int i = 0; i < strip; ++i) {
            const Vec x = splat(a[i * a_i_stride]);
            GGML_PAGED_UNROLL
            for (int v = 0; v < vectors; ++v) {
                sums[i * vectors + v] = fma(x, row[v], sums[i * vectors + v]);
            }
        }
    }
    GGML_PAGED_UNROLL
    for (int n = 0; n < strip * vectors; ++n) {
        store(out(n), sums[n]);
    }
}

class WideTask {
public:
    struct Buffers {
        Buffers(const Shape & shape, Arena & arena)
            : rows(round_up(most_rows(shape), panel_rows)), k_stride(padded(shape.k_dim) + line_floats),
              v_stride(padded(shape.v_dim) + line_floats), q(arena.take(rows * shape.k_dim)),
              values(arena.take(rows * padded(shape.v_dim))), maxes(arena.take(rows)), sums(arena.take(rows)),
              keep(arena.take(panel_rows)), scores(arena.take(size_t{tile_keys} * panel_rows)),
              k(arena.take(tile_keys * k_stride)), v(arena.take(tile_keys * v_stride)) {}

        size_t rows;
        size_t k_stride; // a line more than the row, or a power of two would crowd a column into few cache sets
        size_t v_stride;
        float * q;      // [panel][k_dim][panel_rows]
        float * values; // [panel][v_dim][panel_rows]
        float * maxes;  // [row]
        float * sums;   // [row]
        float * keep;   // [panel_rows]: what a new maximum leaves of the old values
        float * scores; // [tile_keys][panel_rows]
        float * k;      // [tile_keys][k_stride]
        float * v;      // [tile_keys][v_stride]
    };

    WideTask(const Shape & shape, const Operands & operands, const Task & task, Arena & arena, float * states)
        : shape_(shape), operands_(operands), task_(task), rows_(shape, operands, task), buffers_(shape, arena),
          states_(states) {}

    void run() {
        start();
        for_each_keys<tile_keys>(task_, [&](const Tile & tile, const Tile & next) { attend(tile, next); });
        finish();
    }

private:
    using Tile = Keys<tile_keys>;

    // Spreads the next tile's requests evenly over this tile's strips.
    struct Ahead {
        Prefetcher prefetcher;
        size_t pairs_per_strip;

        Ahead(const Rows & rows, const Task & task, const Tile & next, size_t strips)
            : prefetcher(rows, task, next), pairs_per_strip(ceil_div(prefetcher.pairs(), strips)) {}

        void advance() { prefetcher.advance(pairs_per_strip); }
    };

    float * q_of(int32_t first_row) const { return buffers_.q + static_cast<size_t>(first_row) * shape_.k_dim; }
    float * values_of(int32_t first_row) const { return buffers_.values + first_row * padded(shape_.v_dim); }

    void start() {
        const size_t rows = round_up(rows_.count(), panel_rows);
        fill(buffers_.q, rows * shape_.k_dim, 0);
        fill(buffers_.values, rows * padded(shape_.v_dim), 0);
        fill(buffers_.maxes, rows, no_score);
        fill(buffers_.sums, rows, 0);
        for (int32_t row = 0; row < rows_.count(); ++row) {
            const int32_t lane = row % panel_rows;
            rows_.read_q(row, task_.head_begin, q_of(row - lane) + lane, panel_rows);
        }
    }

    void convert_tile(const Rows & source, const Tile & tile, float * to, size_t stride) const {
        const char * heads[tile_keys];
        for (int32_t i = 0; i < tile_keys; ++i) {
            heads[i] = address_of(source, tile.slots[i], task_.head_begin);
        }
        convert(source, {heads, 0}, round_up(tile.count, longest_strip), to, stride);
    }

    void attend(const Tile & tile, const Tile & next) {
        convert_tile(operands_.k, tile, buffers_.k, buffers_.k_stride);
        convert_tile(operands_.v, tile, buffers_.v, buffers_.v_stride);
        constexpr int strip = strip_of<panel_vectors>;
        const size_t panels = ceil_div(rows_.count(), panel_rows);
        Ahead k_ahead(operands_.k, task_, next, panels * (tile_keys / strip));
        Ahead v_ahead(operands_.v, task_, next, panels * ceil_div(shape_.v_dim, strip));
        for (int32_t first = 0; first < rows_.count(); first += panel_rows) {
            with_count<panel_vectors>(smaller(panel_vectors, ceil_div(rows_.count() - first, lanes)), [&](auto count) {
                attend_panel<decltype(count)::value>(tile, first, k_ahead, v_ahead);
            });
        }
    }

    template <int vectors>
    GGML_PAGED_APART void attend_panel(const Tile & tile, int32_t first, Ahead & k_ahead, Ahead & v_ahead) {
        constexpr int strip = strip_of<vectors>;
        const int32_t last = smaller(first + panel_rows, rows_.count()) - 1;
        const int32_t keys = clamped(rows_.query(last).key_end - tile.first, tile.count);
        if (keys == 0 || rows_.query(first).key_begin >= tile.first + keys) {
            return;
        }

        float * scores = buffers_.scores;
        for (size_t key = 0; key < static_cast<size_t>(keys); key += strip) {
            k_ahead.advance();
            multiply_strip<vectors>(buffers_.k + key * buffers_.k_stride, buffers_.k_stride, 1, q_of(first),
                                    shape_.k_dim, nullptr, scores + key * panel_rows);
        }
        if (operands_.softcap != 0) {
            for (size_t key = 0; key < static_cast<size_t>(keys); ++key) {
                apply_softcap(scores + key * panel_rows, size_t{vectors} * lanes, operands_.softcap);
            }
        }
        if (!rows_.unmasked(first, last, tile.first, tile.first + keys)) {
            for (int32_t row = first; row <= last; ++row) {
                mask(row, tile, keys, scores + (row - first));
            }
        }
        weigh<vectors>(first, keys);
        for (size_t d = 0; d < static_cast<size_t>(shape_.v_dim); d += strip) {
            v_ahead.advance();
            multiply_strip<vectors>(buffers_.v + d, 1, buffers_.v_stride, scores, keys, buffers_.keep,
                                    values_of(first) + d * panel_rows);
        }
    }

    // Adds ALiBi to a row's scores, and hides those that its query may not see.
    void mask(int32_t row, const Tile & tile, int32_t keys, float * scores) const {
        const Query & query = rows_.query(row);
        const size_t end = clamped(query.key_end - tile.first, keys);
        const size_t begin = clamped(query.key_begin - tile.first, static_cast<int32_t>(end));
        for (size_t i = 0; i < begin; ++i) {
            scores[i * panel_rows] = minus_infinity;
        }
        if (const float slope = rows_.slope(row, task_.head_begin); slope != 0) {
            for (size_t i = begin; i < end; ++i) {
                scores[i * panel_rows] -= slope * distance(query, tile.positions[i]);
            }
        }
        for (size_t i = end; i < static_cast<size_t>(keys); ++i) {
            scores[i * panel_rows] = minus_infinity;
        }
    }

    // Turns a panel's scores into weights, in place.
    template <int vectors>
    void weigh(int32_t first, int32_t keys) {
        float * const scores = buffers_.scores;
        float * const end = scores + static_cast<size_t>(keys) * panel_rows;
        float * const maxes = buffers_.maxes + first;
        float * const sums = buffers_.sums + first;
        Vec top[vectors];
        GGML_PAGED_UNROLL
        for (int v = 0; v < vectors; ++v) {
            top[v] = load(maxes + v * lanes);
        }
        for (const float * at = scores; at < end; at += panel_rows) {
            GGML_PAGED_UNROLL
            for (int v = 0; v < vectors; ++v) {
                top[v] = max(top[v], load(at + v * lanes));
            }
        }
        GGML_PAGED_UNROLL
        for (int v = 0; v < vectors; ++v) {
            Vec sum = splat(0);
            for (float * at = scores + v * lanes; at < end; at += panel_rows) {
                const Vec weight = exp2(load(at) - top[v]);
                store(at, weight);
                sum = sum + weight;
            }
            const Vec keep = exp2(load(maxes + v * lanes) - top[v]);
            store(buffers_.keep + v * lanes, keep);
            store(maxes + v * lanes, top[v]);
            store(sums + v * lanes, fma(load(sums + v * lanes), keep, sum));
        }
    }

    void finish() {
        for (int32_t row = 0; row < rows_.count(); ++row) {
            const int32_t lane = row % panel_rows;
            const float * values = values_of(row - lane) + lane;
            float * state = states_ + row * state_floats(shape_);
            state[state_max] = buffers_.maxes[row];
            state[state_sum] = buffers_.sums[row];
            for (size_t d = 0; d < static_cast<size_t>(shape_.v_dim); ++d) {
                state[state_values + d] = values[d * panel_rows];
            }
        }
    }

    const Shape & shape_;
    const Operands & operands_;
    const Task & task_;
    TaskRows rows_;
    Buffers buffers_;
    float * states_;
};

} // namespace ggml_paged::GGML_PAGED_ISA
