// The prefill loop: many rows of one KV head, with an online softmax. It is compute-bound, so a tile of K or V is
// converted to f32 once, and then multiplied with all the rows.
//
// The vector lanes run along the rows, and K and V are broadcast. So neither is ever transposed, the softmax needs no
// work across lanes, and both matmuls are the same loop.
#pragma once

#include "cpp/attention/cpu/exact.h"
#include "cpp/attention/cpu/formats.h"
#include "cpp/attention/cpu/scores.h"
#include "cpp/attention/exact_splits.h"

namespace ggml_paged::GGML_PAGED_ISA {

template <bool exact>
class PrefillTask {
public:
    static constexpr int tile_keys = exact ? chunk_keys : 64;

    struct Buffers {
        Buffers(const Shape & shape, Arena & arena)
            : rows(round_up(most_rows(shape), panel_rows)), k_stride(padded(shape.k_dim) + line_floats),
              v_stride(padded(shape.v_dim) + line_floats), q(arena.take(rows * shape.k_dim)),
              values(arena.take(rows * padded(shape.v_dim))), maxes(arena.take(rows)), sums(arena.take(rows)),
              keep(arena.take(panel_rows)), scores(arena.take(size_t{tile_keys} * panel_rows)),
              k(arena.take(tile_keys * k_stride)), v(arena.take(tile_keys * v_stride)),
              splits(exact ? rows : 0, padded(shape.v_dim), arena) {}

        size_t rows;
        // The strides are a cache line longer than a head, since a power of two would crowd a column into few cache
        // sets.
        size_t k_stride;
        size_t v_stride;
        float * q;      // [panel][k_dim][panel_rows]
        float * values; // [panel][v_dim][panel_rows]
        float * maxes;  // [row]
        float * sums;   // [row]
        float * keep;   // [panel_rows]: the factor by which a new maximum scales the old values
        float * scores; // [tile_keys][panel_rows]
        float * k;      // [tile_keys][k_stride]
        float * v;      // [tile_keys][v_stride]
        ExactSplits splits;
    };

    PrefillTask(const Shape & shape, const Operands & operands, const Task & task, Arena & arena, float * states)
        : shape_(shape), operands_(operands), task_(task), rows_(shape, operands, task), buffers_(shape, arena),
          states_(states) {}

    void run() {
        start();
        for_each_keys<tile_keys>(shape_, task_, [&](const Tile & tile, const Tile & next) {
            attend(tile, next);
            if (exact && (next.count == 0 || next.first == exact_split_begin(next.first))) {
                buffers_.splits.close(padded_rows(), buffers_.maxes, buffers_.values);
            }
        });
        finish();
    }

private:
    using Tile = Keys<tile_keys>;

    // Spreads the prefetches for the next tile evenly over the strips of the current tile.
    struct TilePrefetcher {
        Prefetcher prefetcher;
        size_t pairs_per_strip;

        TilePrefetcher(const Rows & rows, const Task & task, const Tile & next, size_t strips)
            : prefetcher(rows, task, next), pairs_per_strip(ceil_div(prefetcher.pairs(), strips)) {}

        void advance() { prefetcher.advance(pairs_per_strip); }
    };

    // Returns where a tile's key `i` lies in the buffers.
    static size_t place_of(size_t i) { return exact ? read_index_of(i) : i; }

    size_t padded_rows() const { return round_up(rows_.count(), panel_rows); }
    float * q_of(int32_t first_row) const { return buffers_.q + static_cast<size_t>(first_row) * shape_.k_dim; }
    float * values_of(int32_t first_row) const { return buffers_.values + first_row * padded(shape_.v_dim); }

    void start() {
        const size_t rows = padded_rows();
        fill(buffers_.q, rows * shape_.k_dim, 0);
        fill(buffers_.values, rows * padded(shape_.v_dim), 0);
        fill(buffers_.maxes, rows, no_score);
        fill(buffers_.sums, rows, 0);
        buffers_.splits.clear(exact ? rows : 0);
        for (int32_t row = 0; row < rows_.count(); ++row) {
            const int32_t lane = row % panel_rows;
            rows_.read_q(row, task_.head_begin, q_of(row - lane) + lane, panel_rows);
        }
    }

    void convert_tile(const Rows & source, const Tile & tile, float * to, size_t stride) const {
        const char * heads[tile_keys];
        for (int32_t i = 0; i < tile_keys; ++i) {
            heads[place_of(i)] = address_of(source, tile.cells[i], task_.head_begin);
        }
        convert(source, {heads, 0}, round_up(tile.span, longest_strip), to, stride);
    }

    void attend(const Tile & tile, const Tile & next) {
        convert_tile(operands_.k, tile, buffers_.k, buffers_.k_stride);
        convert_tile(operands_.v, tile, buffers_.v, buffers_.v_stride);
        constexpr int strip = strip_of<panel_vectors>;
        const size_t panels = ceil_div(rows_.count(), panel_rows);
        TilePrefetcher next_k(operands_.k, task_, next, panels * (tile_keys / strip));
        TilePrefetcher next_v(operands_.v, task_, next, panels * ceil_div(shape_.v_dim, strip));
        for (int32_t first = 0; first < rows_.count(); first += panel_rows) {
            with_count<panel_vectors>(smaller(panel_vectors, ceil_div(rows_.count() - first, lanes)), [&](auto count) {
                attend_panel<decltype(count)::value>(tile, first, next_k, next_v);
            });
        }
    }

    template <int vectors>
    GGML_PAGED_NOINLINE void attend_panel(const Tile & tile, int32_t first, TilePrefetcher & next_k,
                                          TilePrefetcher & next_v) {
        constexpr int strip = strip_of<vectors>;
        const int32_t last = smaller(first + panel_rows, rows_.count()) - 1;
        const int32_t seen = clamped(rows_.query(last).key_end - tile.first, tile.count);
        if (seen == 0 || rows_.query(first).key_begin >= tile.first + seen) {
            return;
        }
        const int32_t keys = exact ? tile_keys : seen;

        float * scores = buffers_.scores;
        for (size_t key = 0; key < static_cast<size_t>(keys); key += strip) {
            next_k.advance();
            const float * k = buffers_.k + key * buffers_.k_stride;
            if constexpr (exact) {
                score_strip_by_lanes<vectors>(k, buffers_.k_stride, q_of(first), shape_.k_dim,
                                              scores + key * panel_rows);
            } else {
                multiply_strip<vectors>(k, buffers_.k_stride, 1, q_of(first), shape_.k_dim, nullptr,
                                        scores + key * panel_rows);
            }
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
            next_v.advance();
            multiply_strip<vectors>(buffers_.v + d, 1, buffers_.v_stride, scores, keys, buffers_.keep,
                                    values_of(first) + d * panel_rows);
        }
    }

    // Adds ALiBi to a row's scores, and masks the keys that its query may not attend to.
    void mask(int32_t row, const Tile & tile, int32_t keys, float * scores) const {
        const Query & query = rows_.query(row);
        const size_t end = clamped(query.key_end - tile.first, smaller(keys, tile.count));
        const size_t begin = clamped(query.key_begin - tile.first, static_cast<int32_t>(end));
        for (size_t i = 0; i < begin; ++i) {
            scores[place_of(i) * panel_rows] = minus_infinity;
        }
        if (const float slope = rows_.slope(row, task_.head_begin); slope != 0) {
            for (size_t i = begin; i < end; ++i) {
                scores[place_of(i) * panel_rows] -= slope * distance(query, tile.positions[i]);
            }
        }
        for (size_t i = end; i < static_cast<size_t>(keys); ++i) {
            scores[place_of(i) * panel_rows] = minus_infinity;
        }
    }

    // Turns a panel's scores into weights, in place.
    template <int vectors>
    void weigh(int32_t first, int32_t keys) {
        float * const scores = buffers_.scores;
        float * const end = scores + static_cast<size_t>(keys) * panel_rows;
        float * const maxes = buffers_.maxes + first;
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
            const Vec keep = exp2(load(maxes + v * lanes) - top[v]);
            store(buffers_.keep + v * lanes, keep);
            store(maxes + v * lanes, top[v]);
            // Exact mode keeps one chain of additions for each lane of a decode task. Otherwise one chain is enough.
            constexpr size_t chains = exact ? lanes : 1;
            float * const sums =
                exact ? buffers_.splits.lane_sums(first + v * lanes) : buffers_.sums + first + v * lanes;
            for (size_t chain = 0; chain < chains; ++chain) {
                const Vec kept = load(sums + chain * lanes) * keep;
                Vec sum = exact ? kept : splat(0);
                for (float * at = scores + chain * panel_rows + v * lanes; at < end; at += chains * panel_rows) {
                    const Vec weight = exp2(load(at) - top[v]);
                    store(at, weight);
                    sum = sum + weight;
                }
                store(sums + chain * lanes, exact ? sum : kept + sum);
            }
        }
    }

    void finish() {
        const RowStates all =
            exact ? buffers_.splits.merged() : RowStates{buffers_.maxes, buffers_.sums, buffers_.values};
        for (int32_t row = 0; row < rows_.count(); ++row) {
            const int32_t lane = row % panel_rows;
            const float * values = all.values + (row - lane) * padded(shape_.v_dim) + lane;
            float * state = states_ + row * state_floats(shape_);
            state[state_max] = all.maxes[row];
            state[state_sum] = all.sums[row];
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
