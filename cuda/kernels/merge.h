// Implements the second kernel of split-K and of cascade attention. It merges the softmax states that a query's tasks
// left, and writes the query's result. A query that saw no key gets zeros.
//
// A lane takes one piece, which is a few dimensions of one head. Where a few queries have many states, as in one long
// sequence, several lanes divide the states of a piece, so that the merge takes only one round of loads.
#pragma once

#include "cuda/kernels/common.h"

namespace ggml_paged::gpu::merge {

// A lane loads this many softmax states at once, so that their latencies overlap.
constexpr int states_at_once = 4;
constexpr int max_piece_lanes = 16;

template <int Dims>
struct State {
    SoftmaxStats stats = {lowest_max, 0};
    Vector<float, Dims> values = {};

    GGML_PAGED_DEVICE void add(const State & other) {
        const float max = fmaxf(stats.max, other.stats.max);
        const float own = power_of_2(stats.max - max);
        const float others = power_of_2(other.stats.max - max);
        stats = {max, stats.sum * own + other.stats.sum * others};
        GGML_PAGED_UNROLL
        for (int i = 0; i < Dims; ++i) {
            values.at[i] = values.at[i] * own + other.values.at[i] * others;
        }
    }

    GGML_PAGED_DEVICE State of_lane_xor(int mask) const {
        State other = {{shuffle_xor(stats.max, mask), shuffle_xor(stats.sum, mask)}};
        GGML_PAGED_UNROLL
        for (int i = 0; i < Dims; ++i) {
            other.values.at[i] = shuffle_xor(values.at[i], mask);
        }
        return other;
    }
};

// Merges the query's states number `first`, `first + step` and so on, for `Dims` dimensions from `d`.
template <int Dims>
GGML_PAGED_DEVICE State<Dims> sum_states(const Arguments & a, const Merge & merge, int head, int d, int first,
                                         int step) {
    State<Dims> total;
    GGML_PAGED_ROLLED
    for (; first < merge.states; first += states_at_once * step) {
        State<Dims> states[states_at_once];
        GGML_PAGED_UNROLL
        for (int i = 0; i < states_at_once; ++i) {
            const size_t index = static_cast<size_t>(merge.first_state + first + i * step) * a.grid.heads + head;
            if (first + i * step < merge.states) {
                states[i] = {a.state_stats[index], load<Vector<float, Dims>>(a.state_values + index * a.v.dim + d)};
            }
        }
        GGML_PAGED_UNROLL
        for (int i = 0; i < states_at_once; ++i) {
            total.add(states[i]);
        }
    }
    return total;
}

template <int Dims>
GGML_PAGED_DEVICE void merge_all(const Arguments & a) {
    const Header header = load<Header>(a.tables);
    const unsigned head_pieces = a.v.dim / Dims;
    const unsigned row_pieces = a.grid.heads * head_pieces;
    const int64_t all_pieces = int64_t{header.merges} * row_pieces;
    int piece_lanes = 1;
    while (piece_lanes < max_piece_lanes && piece_lanes * states_at_once < header.max_states &&
           2 * piece_lanes * all_pieces <= block_count() * block_threads) {
        piece_lanes *= 2;
    }
    const unsigned warp_pieces = warp_lanes / piece_lanes;
    const unsigned row_warps = (row_pieces + warp_pieces - 1) / warp_pieces;
    const unsigned warps = block_count() * block_warps;
    const unsigned warp = block_index() * block_warps + warp_index();
    const int lane_in_piece = static_cast<int>(lane_index() / warp_pieces);

    // The loop counts the Merge record and the warp within that record separately, because a single index could
    // overflow 32 bits.
    unsigned warp_in_row = warp % row_warps;
    for (int index = warp / row_warps; index < header.merges;) {
        const Merge merge = (&load<Merge>(a.tables + header.merges_at))[index];
        const unsigned piece = warp_in_row * warp_pieces + lane_index() % warp_pieces;
        const int head = std::min(piece, row_pieces - 1) / head_pieces;
        const int d = piece % head_pieces * Dims;
        wait_for_earlier_kernels();
        State<Dims> total = sum_states<Dims>(a, merge, head, d, lane_in_piece, piece_lanes);
        for (int mask = static_cast<int>(warp_pieces); mask < warp_lanes; mask *= 2) {
            total.add(total.of_lane_xor(mask));
        }
        if (lane_in_piece == 0 && piece < row_pieces) {
            const Output output = finish_row(a, {merge.row, head, 0, 0, 0, no_state}, total.stats, false);
            GGML_PAGED_UNROLL
            for (int i = 0; i < Dims; ++i) {
                total.values.at[i] *= output.factor;
            }
            store(output.values + d, total.values);
        }
        warp_in_row += warps % row_warps;
        index += warps / row_warps + (warp_in_row >= row_warps ? 1 : 0);
        warp_in_row -= warp_in_row >= row_warps ? row_warps : 0;
    }
}

// Returns the number of thread blocks to launch merge_states with.
constexpr int blocks_for(const Grid & grid) {
    const int64_t attending = attention_blocks(grid);
    const int64_t one_warp_a_head = (int64_t{grid.queries} * grid.heads + block_warps - 1) / block_warps;
    return static_cast<int>(
        std::clamp(one_warp_a_head, std::min(one_warp_a_head * max_piece_lanes, attending), 4 * attending));
}

static GGML_PAGED_KERNEL(block_threads, 4 * blocks_per_sm) void merge_states(const Arguments a) {
    let_next_kernel_start();
    if (a.v.dim % 4 == 0 && reinterpret_cast<size_t>(a.result) % sizeof(Vector<float, 4>) == 0) {
        merge_all<4>(a);
    } else {
        merge_all<1>(a);
    }
    keep_order_of_kernels();
}

} // namespace ggml_paged::gpu::merge
