// Implements the attention kernel for ordinary CUDA cores. It takes any GPU, head size and KV type, and works in f32.
//
// The thread block converts 32 keys by 128 dimensions at a time into shared memory. Each warp owns up to four rows. For
// the scores a lane takes one key, and for the values it takes four dimensions. A task with more rows takes several
// passes.
#pragma once

#include "cuda/kernels/elements.h"

namespace ggml_paged::gpu::plain {

using Float4 = Vector<float, 4>;

constexpr int tile_keys = warp_lanes;
constexpr int tile_vectors = warp_lanes;
constexpr int tile_dims = 4 * tile_vectors;
constexpr int warp_rows = 4;

// Shared memory starts with this struct, which is followed by each row's q and its sums of values.
struct Shared {
    Float4 tile[tile_keys][tile_vectors + 1]; // The extra column avoids bank conflicts.
    Float4 weights[block_warps][tile_keys];   // the softmax weights of each warp's four rows
};

constexpr int float4_count(int dim) {
    return (dim + 3) / 4;
}

constexpr int row_bytes(const Arguments & a) {
    return (float4_count(a.k.dim) + float4_count(a.v.dim)) * static_cast<int>(sizeof(Float4));
}

constexpr int pass_rows(const Arguments & a) {
    constexpr int available = (48 << 10) - static_cast<int>(sizeof(Shared));
    return std::clamp(available / row_bytes(a), 1, block_warps * warp_rows);
}

constexpr size_t shared_bytes(const Arguments & a) {
    return sizeof(Shared) + static_cast<size_t>(pass_rows(a)) * row_bytes(a);
}

// The oldest GPUs allow a thread block this much shared memory. The largest heads need 51 KiB.
constexpr int max_shared_bytes = 64 << 10;

GGML_PAGED_DEVICE Shared & shared() {
    return *reinterpret_cast<Shared *>(shared_memory());
}

template <Type Stored>
GGML_PAGED_DEVICE void convert_tile(const KvRows & rows, const char * head, int own_cell, int first_dim) {
    GGML_PAGED_UNROLL_TWICE
    for (int key = warp_index(); key < tile_keys; key += block_warps) {
        const int cell = shuffle(own_cell, key);
        GGML_PAGED_UNROLL
        for (int i = 0; i < 4; ++i) {
            const int d = i * warp_lanes + lane_index();
            const bool present = cell >= 0 && first_dim + d < rows.dim;
            shared().tile[key][d / 4].at[d % 4] =
                present ? element<Stored>(head + cell * rows.cell_stride, first_dim + d) : 0;
        }
    }
}

// Converts a tile of K or V into shared memory. Each lane passes the cell of its own key.
GGML_PAGED_DEVICE void fill_tile(const Grid & grid, const KvRows & rows, int cell, int first_dim) {
    const char * head = rows.data + block_kv_head(grid) * rows.head_stride;
    barrier<block_warps>();
    switch (rows.type) {
        case Type::f32: convert_tile<Type::f32>(rows, head, cell, first_dim); break;
        case Type::f16: convert_tile<Type::f16>(rows, head, cell, first_dim); break;
        case Type::bf16: convert_tile<Type::bf16>(rows, head, cell, first_dim); break;
        case Type::q8_0: convert_tile<Type::q8_0>(rows, head, cell, first_dim); break;
        case Type::q4_0: convert_tile<Type::q4_0>(rows, head, cell, first_dim); break;
        case Type::q4_1: convert_tile<Type::q4_1>(rows, head, cell, first_dim); break;
        case Type::q5_0: convert_tile<Type::q5_0>(rows, head, cell, first_dim); break;
        case Type::q5_1: convert_tile<Type::q5_1>(rows, head, cell, first_dim); break;
        case Type::f8_e4m3: convert_tile<Type::f8_e4m3>(rows, head, cell, first_dim); break;
        case Type::iq4_nl: convert_tile<Type::iq4_nl>(rows, head, cell, first_dim); break;
    }
    barrier<block_warps>();
}

// Holds the online softmax of one warp's rows during one pass over a task's keys.
class Pass {
public:
    GGML_PAGED_DEVICE Pass(const Arguments & a, const Task & task, int first_row) : a_(a), task_(task) {
        GGML_PAGED_UNROLL
        for (int r = 0; r < warp_rows; ++r) {
            rows_[r] =
                find_row(a, task, pass_row(r) < pass_rows(a) ? first_row + pass_row(r) : row_count(a.grid, task));
            stats_[r] = {lowest_max, 0};
            if (rows_[r].exists()) {
                start_row(r);
            }
        }
    }

    GGML_PAGED_DEVICE void add_tile(int first_key) {
        const int index = first_key + lane_index();
        const Key key = find_key(a_.tables, task_, index);
        float scores[warp_rows] = {};
        for (int d = 0; d < a_.k.dim; d += tile_dims) {
            fill_tile(a_.grid, a_.k, key.cell, d);
            add_scores(d / 4, scores);
        }
        float rescale[warp_rows];
        GGML_PAGED_UNROLL
        for (int r = 0; r < warp_rows; ++r) {
            rescale[r] = update_softmax(r, rows_[r].sees(index) ? score_of(r, scores[r], key) : -INFINITY);
        }
        for (int d = 0; d < a_.v.dim; d += tile_dims) {
            fill_tile(a_.grid, a_.v, key.cell, d);
            add_values(d / 4 + lane_index(), rescale);
        }
    }

    GGML_PAGED_DEVICE void finish() {
        GGML_PAGED_UNROLL
        for (int r = 0; r < warp_rows; ++r) {
            if (rows_[r].exists()) {
                const SoftmaxStats stats = {stats_[r].max, sum_of_lanes<warp_lanes>(stats_[r].sum)};
                write_row(r, finish_row(a_, rows_[r], stats, lane_index() == 0));
            }
        }
    }

private:
    // Returns the index in the pass of the warp's row `r`. Rows go to the warps round-robin, so that four rows keep
    // four warps busy.
    static GGML_PAGED_DEVICE int pass_row(int r) { return r * block_warps + warp_index(); }

    GGML_PAGED_DEVICE Float4 * query(int r) const {
        return reinterpret_cast<Float4 *>(shared_memory() + sizeof(Shared) + pass_row(r) * row_bytes(a_));
    }

    GGML_PAGED_DEVICE Float4 * values(int r) const { return query(r) + float4_count(a_.k.dim); }

    GGML_PAGED_DEVICE void start_row(int r) {
        const float * from = query_of(a_, rows_[r]);
        for (int d = lane_index(); d < 4 * float4_count(a_.k.dim); d += warp_lanes) {
            query(r)[d / 4].at[d % 4] = d < a_.k.dim ? from[d] : 0;
        }
        for (int i = lane_index(); i < float4_count(a_.v.dim); i += warp_lanes) {
            values(r)[i] = {};
        }
    }

    GGML_PAGED_DEVICE void add_scores(int first_vector, float (&scores)[warp_rows]) const {
        const int count = std::min(int{tile_vectors}, float4_count(a_.k.dim) - first_vector);
        for (int i = 0; i < count; ++i) {
            const Float4 k = shared().tile[lane_index()][i];
            GGML_PAGED_UNROLL
            for (int r = 0; r < warp_rows; ++r) {
                if (rows_[r].exists()) {
                    const Float4 q = query(r)[first_vector + i];
                    scores[r] += q.at[0] * k.at[0] + q.at[1] * k.at[1] + q.at[2] * k.at[2] + q.at[3] * k.at[3];
                }
            }
        }
    }

    // Applies the scale, the soft cap and ALiBi to a dot product, and returns the score in base 2.
    GGML_PAGED_DEVICE float score_of(int r, float dot, Key key) const {
        const float scaled = dot * a_.scale;
        const float score =
            to_base_2 * (a_.softcap != 0 ? a_.softcap * tanhf(scaled * reciprocal(a_.softcap)) : scaled);
        return a_.slopes != nullptr ? score - slope_of(a_, rows_[r]) * distance(rows_[r], key.position) : score;
    }

    // Does one step of the online softmax. It leaves the key's weight in shared memory for add_values, and returns the
    // factor that rescales the row's sums so far.
    GGML_PAGED_DEVICE float update_softmax(int r, float score) {
        const float max = fmaxf(stats_[r].max, max_of_lanes<warp_lanes>(score));
        const float rescale = power_of_2(stats_[r].max - max);
        const float weight = power_of_2(score - max);
        stats_[r] = {max, stats_[r].sum * rescale + weight};
        shared().weights[warp_index()][lane_index()].at[r] = weight;
        return rescale;
    }

    GGML_PAGED_DEVICE void add_values(int vector, const float (&rescale)[warp_rows]) const {
        if (vector >= float4_count(a_.v.dim)) {
            return;
        }
        Float4 sums[warp_rows] = {};
        for (int key = 0; key < tile_keys; ++key) {
            const Float4 v = shared().tile[key][lane_index()];
            const Float4 weights = shared().weights[warp_index()][key];
            GGML_PAGED_UNROLL
            for (int i = 0; i < 4 * warp_rows; ++i) {
                sums[i / 4].at[i % 4] += weights.at[i / 4] * v.at[i % 4];
            }
        }
        GGML_PAGED_UNROLL
        for (int r = 0; r < warp_rows; ++r) {
            if (rows_[r].exists()) {
                const Float4 before = values(r)[vector];
                GGML_PAGED_UNROLL
                for (int i = 0; i < 4; ++i) {
                    sums[r].at[i] += before.at[i] * rescale[r];
                }
                values(r)[vector] = sums[r];
            }
        }
    }

    GGML_PAGED_DEVICE void write_row(int r, Output output) const {
        for (int vector = lane_index(); vector < float4_count(a_.v.dim); vector += warp_lanes) {
            for (int d = 4 * vector; d < std::min(4 * vector + 4, a_.v.dim); ++d) {
                output.values[d] = values(r)[vector].at[d % 4] * output.factor;
            }
        }
    }

    const Arguments & a_;
    const Task & task_;
    Row rows_[warp_rows];
    SoftmaxStats stats_[warp_rows]; // Each lane sums only its own keys, until finish adds the lanes up.
};

static GGML_PAGED_KERNEL(block_threads, blocks_per_sm) void attend(const Arguments a) {
    wait_for_earlier_kernels();
    for (int at = first_task_at(block_queue(a.grid)); at != 0;) {
        const Task task = load<Task>(a.tables + at);
        for (int row = 0; row < row_count(a.grid, task); row += pass_rows(a)) {
            Pass pass(a, task, row);
            for (int key = task.key_begin; key < task.key_end; key += tile_keys) {
                pass.add_tile(key);
            }
            pass.finish();
        }
        at = task.next_at;
    }
}

} // namespace ggml_paged::gpu::plain
