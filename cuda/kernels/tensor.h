// Implements the tensor-core attention kernel, for both decode and prefill. It takes head sizes up to 256 in f16, bf16,
// q8_0 or q4_0, on sm_80 and later.
//
// q and the softmax weights are rounded to 16 bits for the MMAs: to bf16 against a bf16 K or V, and otherwise to f16.
// Sums are f32, except within one tile of a prefill task's values on a GeForce.
#pragma once

#include "cuda/kernels/pipeline.h"
#include "cuda/kernels/warp_rows.h"

namespace ggml_paged::gpu::tensor {

using Float4 = Vector<float, 4>;

GGML_PAGED_DEVICE Row * shared_rows() {
    return reinterpret_cast<Row *>(shared_memory());
}

// Returns the row that this lane looks up. Each warp takes a quarter of the task's rows, one row for each lane.
template <typename T>
GGML_PAGED_DEVICE Row find_own_row(const Arguments & a, const Task & task, Thread thread) {
    constexpr int warp_rows = T::rows / block_warps;
    return find_row(a, task, thread.warp * warp_rows + thread.lane % warp_rows);
}

// Puts the task's rows into shared memory, and their q unless it stays in registers.
template <typename T>
GGML_PAGED_DEVICE void share_rows(const Arguments & a, const Row & own, Thread thread) {
    constexpr int warp_rows = T::rows / block_warps;
    constexpr int row_vectors = T::has_q_in_registers ? 0 : T::dim / 4;
    const int first_row = thread.warp * warp_rows;
    if (thread.lane < warp_rows) {
        shared_rows()[first_row + thread.lane] = own;
    }
    GGML_PAGED_UNROLL
    for (int first = 0; first < warp_rows * row_vectors; first += warp_lanes) {
        const int r = (first + thread.lane) / (T::dim / 4);
        const int d = (first + thread.lane) % (T::dim / 4) * 4;
        const Row row = {shuffle(own.query, r), shuffle(own.head, r), 0, 0, 0, no_state};
        const Float4 q = row.exists() && d < a.k.dim ? load<Float4>(query_of(a, row) + d) : Float4{};
        store(shared_memory() + T::q_at + T::chunk_at(T::rows, first_row + r, d / chunk_values) + d % chunk_values * 2,
              Vector<uint32_t, 2>{{round_query(a, q.at[0], q.at[1]), round_query(a, q.at[2], q.at[3])}});
    }
}

// Computes the softmax weights of one tile of keys.
template <typename T>
GGML_PAGED_DEVICE void compute_weights(const Arguments & a, const Task & task, const char * k_tile, int first_key,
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
    if (first_key < task.unmasked_begin || first_key + T::scored_keys > task.unmasked_end) {
        rows.mask(shared_rows(), first_key);
    }
    rows.update_softmax();
}

template <typename T>
GGML_PAGED_DEVICE void write_rows(const Arguments & a, const WarpRows<T> & rows) {
    GGML_PAGED_UNROLL
    for (int r = 0; r < rows.lane_rows; ++r) {
        const SoftmaxStats stats = rows.stats(r);
        const Row row = shared_rows()[rows.row_index(r)];
        if (row.exists()) {
            const Output output = finish_row(a, row, stats, rows.first_column() == 0);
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

// Warps that have the same rows and different keys merge their softmax states through the shared memory that
// held their K and V buffers.
template <typename T>
GGML_PAGED_DEVICE void merge_warps_and_write_rows(const Arguments & a, const Task & task, Thread thread,
                                                  const WarpRows<T> & rows) {
    const auto exchanged = [](int kv_warp, int row) {
        return reinterpret_cast<float *>(shared_memory() + T::pipelines_at +
                                         (kv_warp * T::rows + row) * T::exchange_pitch);
    };
    barrier<block_warps>();
    GGML_PAGED_UNROLL
    for (int r = 0; r < rows.lane_rows; ++r) {
        float * to = exchanged(T::kv_warp(thread), rows.row_index(r));
        const SoftmaxStats stats = rows.stats(r);
        if (rows.first_column() == 0) {
            store(to + T::dim, stats);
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
        SoftmaxStats total = {lowest_max, 0};
        GGML_PAGED_UNROLL
        for (int kv_warp = 0; kv_warp < T::kv_warps; ++kv_warp) {
            total.max = fmaxf(total.max, load<SoftmaxStats>(exchanged(kv_warp, r) + T::dim).max);
        }
        Float4 sums = {};
        GGML_PAGED_UNROLL
        for (int kv_warp = 0; kv_warp < T::kv_warps; ++kv_warp) {
            const SoftmaxStats stats = load<SoftmaxStats>(exchanged(kv_warp, r) + T::dim);
            const Float4 values = load<Float4>(exchanged(kv_warp, r) + d);
            const float rescale = power_of_2(stats.max - total.max);
            total.sum += stats.sum * rescale;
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
    KvPipeline<T> pipeline(a, task, thread);
    wait_for_earlier_kernels();
    pipeline.start();
    share_rows<T>(a, own_row, thread);
    barrier<block_warps>();

    WarpRows<T> rows(thread);
    if constexpr (T::has_q_in_registers) {
        rows.load_queries(a, shared_rows());
    }
    // A warp beyond the task's last row still loads its share of the keys.
    const bool has_rows = !T::skips_warps_without_rows || rows.first_row() < row_count(a.grid, task);
    const int own_key = T::first_scored_key(thread);
    for (int tile = 0; pipeline.first_key(tile) < task.key_end; ++tile) {
        const char * k_tile = pipeline.keys(tile) + own_key * T::pitch;
        if (has_rows) {
            compute_weights(a, task, k_tile, pipeline.first_key(tile) + own_key, rows);
        }
        const char * v_tile = pipeline.values(tile) + own_key * T::pitch;
        if (has_rows && a.v.type == Type::bf16) {
            rows.template add_values<true>(v_tile);
        } else if (has_rows) {
            rows.template add_values<false>(v_tile);
        }
    }

    if constexpr (T::kv_warps == 1) {
        write_rows(a, rows);
    } else {
        merge_warps_and_write_rows(a, task, thread, rows);
    }
}

template <int Dim, bool GeForce>
constexpr int mma_shared_bytes(const Arguments & a) {
    return std::max({Tiling<Dim, TaskKind::decode, GeForce>::shared_bytes(a),
                     Tiling<Dim, TaskKind::drafts, GeForce>::shared_bytes(a),
                     Tiling<Dim, TaskKind::prefill, GeForce>::shared_bytes(a)});
}

template <int Dim>
constexpr size_t shared_bytes(const Arguments & a, bool may_use_wgmma, int architecture) {
    if (is_geforce_class(architecture)) {
        return mma_shared_bytes<Dim, true>(a);
    }
    return std::max(mma_shared_bytes<Dim, false>(a),
                    may_use_wgmma ? Tiling<Dim, TaskKind::prefill_wgmma>::shared_bytes(a) : 0);
}

template <int Dim, TaskKind Kind>
GGML_PAGED_DEVICE void run_with_mma(const Arguments & a, const Task & task) {
    if (is_geforce_class(compiled_architecture())) {
        run_task<Tiling<Dim, Kind, true>>(a, task);
    } else {
        run_task<Tiling<Dim, Kind>>(a, task);
    }
}

// One kernel takes tasks of all kinds, so that a mixed batch is one launch whose load is balanced as a
// whole.
template <int Dim>
GGML_PAGED_KERNEL(block_threads, blocks_per_sm)
void attend(const Arguments a) {
    if constexpr (compiles_tensor_kernel) {
        let_next_kernel_start();
        for (int at = first_task_at(block_queue(a.grid)); at != 0;) {
            const Task task = load<Task>(a.tables + at);
            if (row_count(a.grid, task) > drafts_rows && has_wgmma()) {
                run_task<Tiling<Dim, TaskKind::prefill_wgmma>>(a, task);
            } else if (row_count(a.grid, task) > drafts_rows) {
                run_with_mma<Dim, TaskKind::prefill>(a, task);
            } else if (row_count(a.grid, task) > mma_rows) {
                run_with_mma<Dim, TaskKind::drafts>(a, task);
            } else if (task.query_count > 0) {
                run_with_mma<Dim, TaskKind::decode>(a, task);
            }
            barrier<block_warps>();
            // Each form avoids a register spill. Head size 256 without wgmma has no register to hold `next_at` during
            // the task, so it loads the field again. The others have no register for that second load.
            at = Dim == 256 && !has_wgmma() ? shuffle(load<Task>(a.tables + at).next_at, 0) : task.next_at;
        }
        keep_order_of_kernels();
    }
}

} // namespace ggml_paged::gpu::tensor
