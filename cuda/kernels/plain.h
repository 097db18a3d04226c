// The kernel on ordinary CUDA cores: any card, head size and KV type, in f32 throughout.
//
// The block converts 32 keys by 128 dimensions at a time into shared memory. Each warp owns up to four rows: for the
// scores a lane is a key, and for the values it is four dimensions. A task with more rows takes several passes.
#pragma once

#include "cuda/kernels/elements.h"

namespace ggml_paged::gpu::plain {

using Four = Vector<float, 4>;

constexpr int tile_keys = warp_lanes;
constexpr int tile_fours = warp_lanes;
constexpr int tile_dims = 4 * tile_fours;
constexpr int warp_rows = 4;

// Each row's q and then its sums of values follow this.
struct Shared {
    Four tile[tile_keys][tile_fours + 1]; // the spare one spreads a column over the banks
    Four weights[block_warps][tile_keys]; // of a warp's rows
};

constexpr int fours(int dim) {
    return (dim + 3) / 4;
}

constexpr int row_bytes(const Arguments & a) {
    return (fours(a.k.dim) + fours(a.v.dim)) * static_cast<int>(sizeof(Four));
}

constexpr int pass_rows(const Arguments & a) {
    constexpr int room = (48 << 10) - static_cast<int>(sizeof(Shared));
    return std::clamp(room / row_bytes(a), 1, block_warps * warp_rows);
}

constexpr size_t shared_bytes(const Arguments & a) {
    return sizeof(Shared) + static_cast<size_t>(pass_rows(a)) * row_bytes(a);
}

// What the oldest cards allow. The largest heads need 51 KiB.
constexpr int most_shared_bytes = 64 << 10;

GGML_PAGED_DEVICE Shared & shared() {
    return *reinterpret_cast<Shared *>(shared_memory());
}

template <Type Stored>
GGML_PAGED_DEVICE void convert_tile(const Rows & rows, const char * head, int own_slot, int first_dim) {
    GGML_PAGED_UNROLL_TWICE
    for (int key = warp_index(); key < tile_keys; key += block_warps) {
        const int slot = shuffle(own_slot, key);
        GGML_PAGED_UNROLL
        for (int i = 0; i < 4; ++i) {
            const int d = i * warp_lanes + lane_index();
            const bool present = slot >= 0 && first_dim + d < rows.dim;
            shared().tile[key][d / 4].at[d % 4] =
                present ? element<Stored>(head + slot * rows.cell_stride, first_dim + d) : 0;
        }
    }
}

// Each lane passes the slot of its own key.
GGML_PAGED_DEVICE void fill_tile(const Grid & grid, const Rows & rows, int slot, int first_dim) {
    const char * head = rows.data + block_kv_head(grid) * rows.head_stride;
    barrier<block_warps>();
    switch (rows.type) {
        case Type::f32: convert_tile<Type::f32>(rows, head, slot, first_dim); break;
        case Type::f16: convert_tile<Type::f16>(rows, head, slot, first_dim); break;
        case Type::bf16: convert_tile<Type::bf16>(rows, head, slot, first_dim); break;
        case Type::q8_0: convert_tile<Type::q8_0>(rows, head, slot, first_dim); break;
        case Type::q4_0: convert_tile<Type::q4_0>(rows, head, slot, first_dim); break;
        case Type::q4_1: convert_tile<Type::q4_1>(rows, head, slot, first_dim); break;
        case Type::q5_0: convert_tile<Type::q5_0>(rows, head, slot, first_dim); break;
        case Type::q5_1: convert_tile<Type::q5_1>(rows, head, slot, first_dim); break;
        case Type::f8_e4m3: convert_tile<Type::f8_e4m3>(rows, head, slot, first_dim); break;
        case Type::iq4_nl: convert_tile<Type::iq4_nl>(rows, head, slot, first_dim); break;
    }
    barrier<block_warps>();
}

// One warp's rows of one pass.
class Pass {
public:
    GGML_PAGED_DEVICE Pass(const Arguments & a, const Task & task, int first_row) : a_(a), task_(task) {
        GGML_PAGED_UNROLL
        for (int r = 0; r < warp_rows; ++r) {
            rows_[r] = find_row(a, task, place(r) < pass_rows(a) ? first_row + place(r) : row_count(a.grid, task));
            weights_[r] = {lowest_max, 0};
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
            fill_tile(a_.grid, a_.k, key.slot, d);
            add_scores(d / 4, scores);
        }
        float rescale[warp_rows];
        GGML_PAGED_UNROLL
        for (int r = 0; r < warp_rows; ++r) {
            rescale[r] = weigh(r, rows_[r].sees(index) ? adjusted(r, scores[r], key) : -INFINITY);
        }
        for (int d = 0; d < a_.v.dim; d += tile_dims) {
            fill_tile(a_.grid, a_.v, key.slot, d);
            add_values(d / 4 + lane_index(), rescale);
        }
    }

    GGML_PAGED_DEVICE void finish() {
        GGML_PAGED_UNROLL
        for (int r = 0; r < warp_rows; ++r) {
            if (rows_[r].exists()) {
                const Weight weight = {weights_[r].max, sum_of_lanes<warp_lanes>(weights_[r].sum)};
                write_row(r, finish_row(a_, rows_[r], weight, lane_index() == 0));
            }
        }
    }

private:
    // Rows are dealt out in turn, so that four of them keep four warps busy.
    static GGML_PAGED_DEVICE int place(int r) { return r * block_warps + warp_index(); }

    GGML_PAGED_DEVICE Four * query(int r) const {
        return reinterpret_cast<Four *>(shared_memory() + sizeof(Shared) + place(r) * row_bytes(a_));
    }

    GGML_PAGED_DEVICE Four * values(int r) const { return query(r) + fours(a_.k.dim); }

    GGML_PAGED_DEVICE void start_row(int r) {
        const float * from = query_of(a_, rows_[r]);
        for (int d = lane_index(); d < 4 * fours(a_.k.dim); d += warp_lanes) {
            query(r)[d / 4].at[d % 4] = d < a_.k.dim ? from[d] : 0;
        }
        for (int i = lane_index(); i < fours(a_.v.dim); i += warp_lanes) {
            values(r)[i] = {};
        }
    }

    GGML_PAGED_DEVICE void add_scores(int first_four, float (&scores)[warp_rows]) const {
        const int count = std::min(int{tile_fours}, fours(a_.k.dim) - first_four);
        for (int i = 0; i < count; ++i) {
            const Four k = shared().tile[lane_index()][i];
            GGML_PAGED_UNROLL
            for (int r = 0; r < warp_rows; ++r) {
                if (rows_[r].exists()) {
                    const Four q = query(r)[first_four + i];
                    scores[r] += q.at[0] * k.at[0] + q.at[1] * k.at[1] + q.at[2] * k.at[2] + q.at[3] * k.at[3];
                }
            }
        }
    }

    GGML_PAGED_DEVICE float adjusted(int r, float product, Key key) const {
        const float scaled = product * a_.scale;
        const float score =
            to_base_2 * (a_.softcap != 0 ? a_.softcap * tanhf(scaled * reciprocal(a_.softcap)) : scaled);
        return a_.slopes != nullptr ? score - slope_of(a_, rows_[r]) * distance(rows_[r], key.position) : score;
    }

    // Leaves the key's weight for add_values, and returns the factor for what the row has summed so far.
    GGML_PAGED_DEVICE float weigh(int r, float score) {
        const float max = fmaxf(weights_[r].max, max_of_lanes<warp_lanes>(score));
        const float rescale = power_of_2(weights_[r].max - max);
        const float weight = power_of_2(score - max);
        weights_[r] = {max, weights_[r].sum * rescale + weight};
        shared().weights[warp_index()][lane_index()].at[r] = weight;
        return rescale;
    }

    GGML_PAGED_DEVICE void add_values(int four, const float (&rescale)[warp_rows]) const {
        if (four >= fours(a_.v.dim)) {
            return;
        }
        Four sums[warp_rows] = {};
        for (int key = 0; key < tile_keys; ++key) {
            const Four v = shared().tile[key][lane_index()];
            const Four weights = shared().weights[warp_index()][key];
            GGML_PAGED_UNROLL
            for (int i = 0; i < 4 * warp_rows; ++i) {
                sums[i / 4].at[i % 4] += weights.at[i / 4] * v.at[i % 4];
            }
        }
        GGML_PAGED_UNROLL
        for (int r = 0; r < warp_rows; ++r) {
            if (rows_[r].exists()) {
                const Four before = values(r)[four];
                GGML_PAGED_UNROLL
                for (int i = 0; i < 4; ++i) {
                    sums[r].at[i] += before.at[i] * rescale[r];
                }
                values(r)[four] = sums[r];
            }
        }
    }

    GGML_PAGED_DEVICE void write_row(int r, Output output) const {
        for (int four = lane_index(); four < fours(a_.v.dim); four += warp_lanes) {
            for (int d = 4 * four; d < std::min(4 * four + 4, a_.v.dim); ++d) {
                output.values[d] = values(r)[four].at[d % 4] * output.factor;
            }
        }
    }

    const Arguments & a_;
    const Task & task_;
    Row rows_[warp_rows];
    Weight weights_[warp_rows]; // each lane sums its own keys
};

static GGML_PAGED_KERNEL(block_threads, resident_blocks) void attend(const Arguments a) {
    wait_for_earlier_kernels();
    for (int at = first_task_at(block_lane(a.grid)); at != 0;) {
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
