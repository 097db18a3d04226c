// Joins the softmax states that a query's tasks left, and writes its result. A query that saw no key gets zeros.
#pragma once

#include "cuda/kernels/common.h"

namespace ggml_paged::gpu::merge {

// States whose loads are in flight together, and the dimensions that each lane takes of them.
constexpr int states_at_once = 8;
constexpr int lane_dims = 4;

// By one warp.
GGML_PAGED_DEVICE void merge_head(const Arguments & a, const Merge & merge, int head) {
    const auto index_of = [&](int state) {
        return static_cast<size_t>(merge.first_state + state) * a.grid.heads + head;
    };
    Weight total = {lowest_max, 0};
    for (int state = lane_index(); state < merge.states; state += warp_lanes) {
        total.max = fmaxf(total.max, a.state_weights[index_of(state)].max);
    }
    total.max = max_of_lanes<warp_lanes>(total.max);
    for (int state = lane_index(); state < merge.states; state += warp_lanes) {
        const Weight weight = a.state_weights[index_of(state)];
        total.sum += weight.sum * power_of_2(weight.max - total.max);
    }
    total.sum = sum_of_lanes<warp_lanes>(total.sum);
    const Output output = finish_row(a, {merge.row, head, 0, 0, 0, no_state}, total, false);

    for (int d = lane_index(); d < a.v.dim; d += lane_dims * warp_lanes) {
        float sums[lane_dims] = {};
        for (int first = 0; first < merge.states; first += states_at_once) {
            GGML_PAGED_UNROLL
            for (int s = 0; s < states_at_once; ++s) {
                // Clamped and weighted by zero, because a branch would keep the loads apart.
                const size_t index = index_of(std::min(first + s, merge.states - 1));
                const float weight = power_of_2(a.state_weights[index].max - total.max);
                GGML_PAGED_UNROLL
                for (int i = 0; i < lane_dims; ++i) {
                    const float value = a.state_values[index * a.v.dim + std::min(d + i * warp_lanes, a.v.dim - 1)];
                    sums[i] += (first + s < merge.states ? weight : 0) * value;
                }
            }
        }
        GGML_PAGED_UNROLL
        for (int i = 0; i < lane_dims; ++i) {
            if (d + i * warp_lanes < a.v.dim) {
                output.values[d + i * warp_lanes] = sums[i] * output.factor;
            }
        }
    }
}

constexpr int blocks_for(const Grid & grid) {
    const int64_t wanted = (int64_t{grid.queries} * grid.heads + block_warps - 1) / block_warps;
    return static_cast<int>(std::min(wanted, int64_t{4} * grid.lanes * grid.kv_heads * grid.slices));
}

static GGML_PAGED_KERNEL(block_threads, 4 * resident_blocks) void merge_states(const Arguments a) {
    const Header header = load<Header>(a.tables);
    const Merge * merges = &load<Merge>(a.tables + header.merges_at);
    const int heads = header.merges * a.grid.heads;
    for (int i = block_index() * block_warps + warp_index(); i < heads; i += block_count() * block_warps) {
        merge_head(a, Merge(merges[i / a.grid.heads]), i % a.grid.heads);
    }
}

} // namespace ggml_paged::gpu::merge
