// The tensor-core kernel, for decode and prefill alike: heads of up to 256 in f16, bf16, q8_0 or q4_0, from sm_80 on.
//
// q and the softmax weights are rounded to 16 bits for the products: bf16 against bf16, and otherwise f16. Sums are
// f32.
#pragma once

#include "cuda/kernels/feed.h"
#include "cuda/kernels/warp_rows.h"

namespace ggml_paged::gpu::tensor {

using Four = Vector<float, 4>;

GGML_PAGED_DEVICE Row * shared_rows() {
    return reinterpret_cast<Row *>(shared_memory());
}

// Each warp brings a quarter of the rows, and its first lanes each look one of them up.
template <typename T>
GGML_PAGED_DEVICE Row find_own_row(const Arguments & a, const Task & task, Thread thread) {
    constexpr int warp_rows = T::rows / block_warps;
    return find_row(a, task, thread.warp * warp_rows + thread.lane % warp_rows);
}

// Scaled so that the products are scores in base 2.
template <typename T>
GGML_PAGED_DEVICE void load_queries(const Arguments & a, const Row & own, Thread thread) {
    constexpr int warp_rows = T::rows / block_warps;
    constexpr int row_fours = T::dim / 4;
    const int first_row = thread.warp * warp_rows;
    if (thread.lane < warp_rows) {
        shared_rows()[first_row + thread.lane] = own;
    }
    const float scale = a.scale * to_base_2;
    GGML_PAGED_UNROLL
    for (int first = 0; first < warp_rows * row_fours; first += warp_lanes) {
        const int r = (first + thread.lane) / row_fours;
        const int d = (first + thread.lane) % row_fours * 4;
        const Row row = {shuffle(own.query, r), shuffle(own.head, r), 0, 0, 0, no_state};
        const Four q = row.exists() && d < a.k.dim ? load<Four>(query_of(a, row) + d) : Four{};
        Vector<uint32_t, 2> rounded;
        GGML_PAGED_UNROLL
        for (int i = 0; i < 2; ++i) {
            const float low = q.at[2 * i] * scale;
            const float high = q.at[2 * i + 1] * scale;
            rounded.at[i] = a.k.type == Type::bf16 ? pack<true>(low, high) : pack<false>(low, high);
        }
        store(shared_memory() + T::q_at + T::chunk_at(T::rows, first_row + r, d / chunk_values) + d % chunk_values * 2,
              rounded);
    }
}

template <typename T>
GGML_PAGED_DEVICE void weigh_keys(const Arguments & a, const Task & task, const char * k_tile, int first_key,
                                  WarpRows<T> & rows) {
    if (a.k.type == Type::bf16) {
        rows.template score<true>(k_tile);
    } else {
        rows.template score<false>(k_tile);
    }
    if (a.softcap != 0) {
        rows.soft_cap(a.softcap * to_base_2);
    }
    if (a.slopes != nullptr) {
        rows.add_alibi(a, task, shared_rows(), first_key);
    }
    if (first_key < task.clear_begin || first_key + T::keys > task.clear_end) {
        rows.mask(shared_rows(), first_key);
    }
    rows.soften();
}

template <typename T>
GGML_PAGED_DEVICE void write_rows(const Arguments & a, const WarpRows<T> & rows) {
    GGML_PAGED_UNROLL
    for (int r = 0; r < rows.lane_rows; ++r) {
        const Weight weight = rows.weight(r);
        const Row row = shared_rows()[rows.row_index(r)];
        if (row.exists()) {
            const Output output = finish_row(a, row, weight, rows.first_column() == 0);
            GGML_PAGED_UNROLL
            for (int tile = 0; tile < rows.value_tiles; ++tile) {
                if (tile * mma_columns < a.v.dim) {
                    store(output.values + tile * mma_columns + rows.first_column(),
                          rows.values(r, tile, output.factor));
                }
            }
        }
    }
}

// The warps of a narrow task have the same rows and different keys. They join their states where their buffers were.
template <typename T>
GGML_PAGED_DEVICE void join_and_write_rows(const Arguments & a, const Task & task, Thread thread,
                                           const WarpRows<T> & rows) {
    const auto exchanged = [](int team, int row) {
        return reinterpret_cast<float *>(shared_memory() + T::teams_at + (team * T::rows + row) * T::exchange_pitch);
    };
    barrier<block_warps>();
    GGML_PAGED_UNROLL
    for (int r = 0; r < rows.lane_rows; ++r) {
        float * to = exchanged(T::team(thread), rows.row_index(r));
        const Weight weight = rows.weight(r);
        if (rows.first_column() == 0) {
            store(to + T::dim, weight);
        }
        GGML_PAGED_UNROLL
        for (int tile = 0; tile < rows.value_tiles; ++tile) {
            store(to + tile * mma_columns + rows.first_column(), rows.values(r, tile, 1));
        }
    }
    barrier<block_warps>();

    for (int i = 4 * (thread.warp * warp_lanes + thread.lane); i < row_count(a.grid, task) * T::dim;
         i += 4 * block_threads) {
        const int r = i / T::dim;
        const int d = i % T::dim;
        Weight total = {lowest_max, 0};
        GGML_PAGED_UNROLL
        for (int team = 0; team < T::teams; ++team) {
            total.max = fmaxf(total.max, load<Weight>(exchanged(team, r) + T::dim).max);
        }
        Four sums = {};
        GGML_PAGED_UNROLL
        for (int team = 0; team < T::teams; ++team) {
            const Weight weight = load<Weight>(exchanged(team, r) + T::dim);
            const Four values = load<Four>(exchanged(team, r) + d);
            const float rescale = power_of_2(weight.max - total.max);
            total.sum += weight.sum * rescale;
            GGML_PAGED_UNROLL
            for (int j = 0; j < 4; ++j) {
                sums.at[j] += values.at[j] * rescale;
            }
        }
        if (const Row row = shared_rows()[r]; row.exists() && d < a.v.dim) {
            const Output output = finish_row(a, row, total, d == 0);
            GGML_PAGED_UNROLL
            for (int j = 0; j < 4; ++j) {
                sums.at[j] *= output.factor;
            }
            store(output.values + d, sums);
        }
    }
}

template <typename T>
GGML_PAGED_DEVICE void run_task(const Arguments & a, const Task & task) {
    const Thread thread = this_thread();
    const Row own_row = find_own_row<T>(a, task, thread);
    Feed<T> feed(a, task, thread);
    wait_for_earlier_kernels();
    feed.start();
    load_queries<T>(a, own_row, thread);
    barrier<block_warps>();

    WarpRows<T> rows(thread);
    // A warp beyond the task's rows still brings its share of the keys.
    const bool has_rows = T::grouped || rows.first_row() < row_count(a.grid, task);
    for (int tile = 0; feed.first_key(tile) < task.key_end; ++tile) {
        const char * k_tile = feed.keys(tile);
        if (has_rows) {
            weigh_keys(a, task, k_tile, feed.first_key(tile), rows);
        }
        const char * v_tile = feed.values(tile);
        if (has_rows && a.v.type == Type::bf16) {
            rows.template add_values<true>(v_tile);
        } else if (has_rows) {
            rows.template add_values<false>(v_tile);
        }
    }

    if constexpr (T::teams == 1) {
        write_rows(a, rows);
    } else {
        join_and_write_rows(a, task, thread, rows);
    }
}

template <int Dim>
constexpr size_t shared_bytes(const Arguments & a, bool may_group) {
    return std::max({Tiling<Dim, MatmulStrategy::narrow>::shared_bytes(a),
                     Tiling<Dim, MatmulStrategy::wide>::shared_bytes(a),
                     may_group ? Tiling<Dim, MatmulStrategy::grouped>::shared_bytes(a) : 0});
}

// One kernel takes both kinds of task, so that a batch of prefill and decode is one launch with one balance of work.
template <int Dim>
GGML_PAGED_KERNEL(block_threads, resident_blocks)
void attend(const Arguments a) {
    if constexpr (compiles_tensor_kernel) {
        let_next_kernel_start();
        for (int at = first_task_at(block_lane(a.grid)); at != 0;) {
            const Task task = load<Task>(a.tables + at);
            if (row_count(a.grid, task) > mma_rows && has_group_products()) {
                run_task<Tiling<Dim, MatmulStrategy::grouped>>(a, task);
            } else if (row_count(a.grid, task) > mma_rows) {
                run_task<Tiling<Dim, MatmulStrategy::wide>>(a, task);
            } else if (task.members > 0) {
                run_task<Tiling<Dim, MatmulStrategy::narrow>>(a, task);
            }
            barrier<block_warps>();
            // The largest heads leave no register to keep it in, and the others none to read it again with.
            at = Dim == 256 ? shuffle(load<Task>(a.tables + at).next_at, 0) : task.next_at;
        }
        keep_order_of_kernels();
    }
}

} // namespace ggml_paged::gpu::tensor
