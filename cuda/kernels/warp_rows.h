// Holds one warp's rows on the tensor cores: their scores for a tile of keys, and the state of their online softmax.
//
// Everything stays in the fragment layout of mma's C (device.h). With i = lane / 4 and j = 2 (lane % 4), a lane has the
// rows i and i + 8 of every 16 rows, and the columns j and j + 1 of every 8 columns.
#pragma once

#include "cuda/kernels/tiling.h"

#include <cfloat>

namespace ggml_paged::gpu::tensor {

// Rounds two values of q for the MMAs, scaled so that their dot products with K are scores in base 2.
GGML_PAGED_DEVICE uint32_t round_query(const Arguments & a, float low, float high) {
    const float scale = a.scale * to_base_2;
    return a.k.type == Type::bf16 ? pack<true>(low * scale, high * scale) : pack<false>(low * scale, high * scale);
}

template <typename T>
class WarpRows {
public:
    static constexpr int lane_rows = 2 * T::warp_row_tiles;
    static constexpr int value_tiles = T::dim / mma_columns;

    GGML_PAGED_DEVICE explicit WarpRows(Thread thread) : thread_(thread) {
        GGML_PAGED_UNROLL
        for (int r = 0; r < lane_rows; ++r) {
            stats_[r] = {lowest_max, 0};
        }
    }

    GGML_PAGED_DEVICE int first_row() const { return T::q_warp(thread_) * mma_rows; }

    // Returns the index in the task of this lane's row `r`.
    GGML_PAGED_DEVICE int row_index(int r) const {
        return first_row() + r / 2 * row_step + r % 2 * 8 + thread_.lane / 4;
    }
    GGML_PAGED_DEVICE int first_column() const { return 2 * (thread_.lane % 4); }

    // Returns two neighbouring columns of a row's sums, times `factor`.
    GGML_PAGED_DEVICE Vector<float, 2> values(int r, int tile, float factor) const {
        return {{values_[r / 2][tile][r % 2 * 2] * factor, values_[r / 2][tile][r % 2 * 2 + 1] * factor}};
    }

    // All lanes of the warp must call this together.
    GGML_PAGED_DEVICE SoftmaxStats stats(int r) const { return {stats_[r].max, sum_of_lanes<4>(stats_[r].sum)}; }

    // Loads this warp's q into registers, in the fragment layout of mma's A.
    GGML_PAGED_DEVICE void load_queries(const Arguments & a, const Row * rows) {
        GGML_PAGED_UNROLL
        for (int r = 0; r < lane_rows; ++r) {
            const Row row = rows[row_index(r)];
            GGML_PAGED_UNROLL
            for (int d = 0; d < T::dim; d += chunk_values) {
                using Pair = Vector<float, 2>;
                const Pair q = row.exists() && d < a.k.dim ? load<Pair>(query_of(a, row) + d + first_column()) : Pair{};
                q_[d / mma_depth][r / 2][d / chunk_values % 2 * 2 + r % 2] = round_query(a, q.at[0], q.at[1]);
            }
        }
    }

    template <bool Bf16>
    GGML_PAGED_DEVICE void score(const char * k_tile) {
        if constexpr (T::uses_wgmma) {
            score_with_wgmma<Bf16>(k_tile);
        } else {
            score_with_mma<Bf16>(k_tile);
        }
    }

    // Applies the soft cap to the scores. `cap` must be scaled to base 2, as the scores are.
    GGML_PAGED_DEVICE void soft_cap(float cap) {
        const float to_exponent = 2 * to_base_2 * reciprocal(cap);
        for_each_score([&](int, int, float & score) {
            score = cap - 2 * cap * reciprocal(power_of_2(score * to_exponent) + 1); // cap * tanh(score / cap)
        });
    }

    GGML_PAGED_DEVICE void add_alibi(const Arguments & a, const Task & task, const Row * rows, int first_key) {
        float slopes[lane_rows];
        GGML_PAGED_UNROLL
        for (int r = 0; r < lane_rows; ++r) {
            slopes[r] = slope_of(a, rows[row_index(r)]);
        }
        GGML_PAGED_UNROLL
        for (int first = 0; first < T::scored_keys; first += warp_lanes) {
            const int own_position = find_key(a.tables, task, first_key + first + thread_.lane).position;
            for_each_score([&](int r, int column, float & score) {
                if (column >= first && column < first + warp_lanes) {
                    const int position = shuffle(own_position, column - first + first_column());
                    score -= slopes[r] * distance(rows[row_index(r)], position);
                }
            });
        }
    }

    GGML_PAGED_DEVICE void mask(const Row * rows, int first_key) {
        for_each_score([&](int r, int column, float & score) {
            score = rows[row_index(r)].sees(first_key + first_column() + column) ? score : -INFINITY;
        });
    }

    // Does one step of the online softmax: turns the scores into weights, and rescales the sums so far to the new
    // maximum.
    GGML_PAGED_DEVICE void update_softmax() {
        float max[lane_rows];
        GGML_PAGED_UNROLL
        for (int r = 0; r < lane_rows; ++r) {
            max[r] = stats_[r].max;
        }
        for_each_score([&](int r, int, float & score) { max[r] = fmaxf(max[r], score); });
        bool rises = false;
        GGML_PAGED_UNROLL
        for (int r = 0; r < lane_rows; ++r) {
            rises |= max[r] > stats_[r].max;
        }
        // Deep into a sequence most tiles hold no new maximum, so the rescaling is usually skipped.
        if (any_lane(rises)) {
            GGML_PAGED_UNROLL
            for (int r = 0; r < lane_rows; ++r) {
                raise_max(r, max_of_lanes<4>(max[r]));
            }
        }
        for_each_score([&](int r, int, float & score) {
            score = power_of_2(score - stats_[r].max);
            stats_[r].sum += score;
        });
    }

    template <bool Bf16>
    GGML_PAGED_DEVICE void add_values(const char * v_tile) {
        if constexpr (T::uses_wgmma) {
            add_values_with_wgmma<Bf16>(v_tile);
        } else if constexpr (T::sums_tiles_in_f16 && !Bf16) {
            add_values_in_f16(v_tile);
        } else {
            add_values_with_mma<Bf16>(v_tile);
        }
    }

private:
    static constexpr int key_tiles = T::scored_keys / mma_columns;

    // A warp's consecutive tiles of rows start this many rows apart.
    static constexpr int row_step = T::q_warps * mma_rows;

    // Holds 16 columns of q or of the weights, as mma's A for each tile of rows.
    using Fragments = uint32_t[T::warp_row_tiles][4];

    template <bool Bf16>
    GGML_PAGED_DEVICE void score_with_mma(const char * k_tile) {
        const int lane = thread_.lane;
        const char * q = shared_memory() + T::q_at + (first_row() + lane % 16) * T::pitch + lane / 16 * chunk_bytes;
        const char * k = k_tile + (lane / 16 * 8 + lane % 8) * T::pitch + lane / 8 % 2 * chunk_bytes;
        for_each_score([](int, int, float & score) { score = 0; });
        GGML_PAGED_UNROLL
        for (int d = 0; d < T::dim; d += mma_depth) {
            Fragments & a = q_[T::has_q_in_registers ? d / mma_depth : 0];
            GGML_PAGED_UNROLL
            for (int m = 0; m < T::warp_row_tiles && !T::has_q_in_registers; ++m) {
                load_matrices<false>(a[m], q + m * row_step * T::pitch + 2 * d);
            }
            GGML_PAGED_UNROLL
            for (int tile = 0; tile < key_tiles; tile += 2) {
                uint32_t b[4];
                load_matrices<false>(b, k + tile * mma_columns * T::pitch + 2 * d);
                mma_pair<Bf16>(scores_, tile, a, b);
            }
        }
    }

    template <bool Bf16>
    GGML_PAGED_DEVICE void score_with_wgmma(const char * k_tile) {
        begin_wgmma();
        GGML_PAGED_UNROLL
        for (int m = 0; m < T::warp_row_tiles; ++m) {
            GGML_PAGED_UNROLL
            for (int chunk = 0; chunk < T::dim / chunk_values; chunk += mma_depth / chunk_values) {
                const uint64_t q =
                    describe_operand(shared_memory(), T::q_at + T::chunk_at(T::rows, m * row_step, chunk));
                const uint64_t k = describe_operand(k_tile, T::chunk_at(T::keys, 0, chunk));
                if (chunk == 0) {
                    wgmma_from_shared<Bf16, false>(scores_[m], q, k);
                } else {
                    wgmma_from_shared<Bf16, true>(scores_[m], q, k);
                }
            }
        }
        wait_for_wgmma(scores_);
    }

    // Rounds the weights of 16 keys to 16 bits. Two C fragments make one A fragment, so the weights never leave
    // registers.
    template <bool Bf16>
    GGML_PAGED_DEVICE void round_weights(int first_key, Fragments & a) const {
        GGML_PAGED_UNROLL
        for (int i = 0; i < 4 * T::warp_row_tiles; ++i) {
            const float (&weights)[4] = scores_[i / 4][first_key / mma_columns + i / 2 % 2];
            a[i / 4][i % 4] = pack<Bf16>(weights[i % 2 * 2], weights[i % 2 * 2 + 1]);
        }
    }

    template <bool Bf16>
    GGML_PAGED_DEVICE void round_all_weights(Fragments (&a)[T::scored_keys / mma_depth]) const {
        GGML_PAGED_UNROLL
        for (int key = 0; key < T::scored_keys; key += mma_depth) {
            round_weights<Bf16>(key, a[key / mma_depth]);
        }
    }

    template <bool Bf16>
    GGML_PAGED_DEVICE void add_values_with_mma(const char * v_tile) {
        const char * v = v_tile + thread_.lane % 16 * T::pitch + thread_.lane / 16 * chunk_bytes;
        GGML_PAGED_UNROLL
        for (int key = 0; key < T::scored_keys; key += mma_depth) {
            Fragments a;
            round_weights<Bf16>(key, a);
            GGML_PAGED_UNROLL
            for (int tile = 0; tile < value_tiles; tile += 2) {
                uint32_t b[4];
                load_matrices<true>(b, v + key * T::pitch + tile * chunk_bytes);
                mma_pair<Bf16>(values_, tile, a, b);
            }
        }
    }

    // Scales each row's weights so that they add up to a half, and returns the factors that undo this. A weighted sum
    // of values then neither overflows f16 nor is lost below it, however small this tile's share of the row is.
    GGML_PAGED_DEVICE Vector<float, lane_rows> normalise_weights() {
        Vector<float, lane_rows> factors = {};
        for_each_score([&](int r, int, float & weight) { factors.at[r] += weight; });
        float scales[lane_rows];
        GGML_PAGED_UNROLL
        for (int r = 0; r < lane_rows; ++r) {
            factors.at[r] = fmaxf(2 * sum_of_lanes<4>(factors.at[r]), FLT_MIN);
            scales[r] = reciprocal(factors.at[r]);
        }
        for_each_score([&](int r, int, float & weight) { weight *= scales[r]; });
        return factors;
    }

    // Only one tile is summed in f16. The tiles are added in f32, so the error does not grow with the context.
    GGML_PAGED_DEVICE void add_values_in_f16(const char * v_tile) {
        const Vector<float, lane_rows> factors = normalise_weights();
        Fragments a[T::keys / mma_depth];
        round_all_weights<false>(a);
        const char * v = v_tile + thread_.lane % 16 * T::pitch + thread_.lane / 16 * chunk_bytes;
        GGML_PAGED_UNROLL
        for (int tile = 0; tile < value_tiles; tile += 2) {
            uint32_t sums[T::warp_row_tiles][2][2] = {};
            GGML_PAGED_UNROLL
            for (int key = 0; key < T::keys; key += mma_depth) {
                uint32_t b[4];
                load_matrices<true>(b, v + key * T::pitch + tile * chunk_bytes);
                GGML_PAGED_UNROLL
                for (int m = 0; m < T::warp_row_tiles; ++m) {
                    mma_in_f16(sums[m][0], a[key / mma_depth][m], b[0], b[1]);
                    mma_in_f16(sums[m][1], a[key / mma_depth][m], b[2], b[3]);
                }
            }
            GGML_PAGED_UNROLL
            for (int i = 0; i < 4 * lane_rows; ++i) {
                const int r = i / 4;
                const auto sum = static_cast<uint16_t>(sums[r / 2][i / 2 % 2][r % 2] >> i % 2 * 16);
                values_[r / 2][tile + i / 2 % 2][r % 2 * 2 + i % 2] += from_f16(sum) * factors.at[r];
            }
        }
    }

    template <bool Bf16>
    GGML_PAGED_DEVICE void add_values_with_wgmma(const char * v_tile) {
        Fragments a[T::keys / mma_depth];
        round_all_weights<Bf16>(a);
        begin_wgmma(a, values_);
        GGML_PAGED_UNROLL
        for (int key = 0; key < T::keys; key += mma_depth) {
            GGML_PAGED_UNROLL
            for (int i = 0; i < T::warp_row_tiles * value_tiles; i += panel_chunks) {
                const int m = i / value_tiles;
                const int tile = i % value_tiles;
                wgmma_from_registers<Bf16>(values_[m] + tile, a[key / mma_depth][m],
                                           describe_operand(v_tile, T::chunk_at(T::keys, key, tile)));
            }
        }
        wait_for_wgmma(values_);
    }

    GGML_PAGED_DEVICE void raise_max(int r, float max) {
        const float rescale = power_of_2(stats_[r].max - max);
        stats_[r] = {max, stats_[r].sum * rescale};
        GGML_PAGED_UNROLL
        for (int i = 0; i < 2 * value_tiles; ++i) {
            values_[r / 2][i / 2][r % 2 * 2 + i % 2] *= rescale;
        }
    }

    template <bool Bf16, int Tiles>
    static GGML_PAGED_DEVICE void mma_pair(float (&c)[T::warp_row_tiles][Tiles][4], int tile, const Fragments & a,
                                           const uint32_t (&b)[4]) {
        GGML_PAGED_UNROLL
        for (int m = 0; m < T::warp_row_tiles; ++m) {
            mma<Bf16>(c[m][tile], a[m], b[0], b[1]);
            mma<Bf16>(c[m][tile + 1], a[m], b[2], b[3]);
        }
    }

    // Calls visit(r, column, score) for each of the lane's scores. Adding first_column() to `column` gives the index of
    // the score's key in the tile.
    template <typename Visit>
    GGML_PAGED_DEVICE void for_each_score(const Visit & visit) {
        GGML_PAGED_UNROLL
        for (int r = 0; r < lane_rows; ++r) {
            GGML_PAGED_UNROLL
            for (int i = 0; i < 2 * key_tiles; ++i) {
                visit(r, i / 2 * mma_columns + i % 2, scores_[r / 2][i / 2][r % 2 * 2 + i % 2]);
            }
        }
    }

    Thread thread_;
    Fragments q_[T::has_q_in_registers ? T::dim / mma_depth : 1]; // all of q, or else its columns in use
    float scores_[T::warp_row_tiles][key_tiles][4];
    float values_[T::warp_row_tiles][value_tiles][4] = {};
    SoftmaxStats stats_[lane_rows]; // Each lane sums only its own columns.
};

} // namespace ggml_paged::gpu::tensor
