// Holds the helpers that the kernels share: warp reductions, reading the tables, and storing a finished row.
#pragma once

#include "cuda/arguments.h"
#include "cuda/tables.h"

#include <device.h>

#include <algorithm>
#include <cmath>

namespace ggml_paged::gpu {

constexpr int warp_lanes = 32;
constexpr int block_warps = 4;
constexpr int block_threads = block_warps * warp_lanes;

constexpr float to_base_2 = 1.44269504088896341F;

// A row's maximum starts at this value. It is finite, so that subtracting it from a masked score of -infinity gives no
// NaN.
constexpr float lowest_max = -1e37F;

// The alignment lets one instruction load or store the whole vector.
template <typename T, int N>
struct alignas(sizeof(T) * N) Vector {
    T at[N];
};

template <typename T>
GGML_PAGED_DEVICE const T & load(const void * from) {
    return *static_cast<const T *>(from);
}

template <typename T>
GGML_PAGED_DEVICE void store(void * to, const T & value) {
    *static_cast<T *>(to) = value;
}

GGML_PAGED_DEVICE int lane_index() {
    return thread_index() % warp_lanes;
}

GGML_PAGED_DEVICE int warp_index() {
    return thread_index() / warp_lanes;
}

// Returns the maximum over each group of `Lanes` neighbouring lanes. sum_of_lanes returns the sum likewise.
template <int Lanes>
GGML_PAGED_DEVICE float max_of_lanes(float value) {
    GGML_PAGED_UNROLL
    for (int mask = 1; mask < Lanes; mask *= 2) {
        value = fmaxf(value, shuffle_xor(value, mask));
    }
    return value;
}

template <int Lanes>
GGML_PAGED_DEVICE float sum_of_lanes(float value) {
    GGML_PAGED_UNROLL
    for (int mask = 1; mask < Lanes; mask *= 2) {
        value += shuffle_xor(value, mask);
    }
    return value;
}

// Neighbouring thread blocks take the same queue for neighbouring KV heads. They run at the same time, so the GPU reads
// whole cells, and not a head here and there.
GGML_PAGED_DEVICE int block_kv_head(const Grid & grid) {
    return block_index() % grid.kv_heads;
}

GGML_PAGED_DEVICE int block_slice(const Grid & grid) {
    return block_index() / grid.kv_heads % grid.slices;
}

GGML_PAGED_DEVICE int block_queue(const Grid & grid) {
    return block_index() / grid.kv_heads / grid.slices;
}

// Under programmatic dependent launch, the next kernel waits only for this one. So this kernel must wait for the
// earlier kernels before it ends, even if it had no work.
GGML_PAGED_DEVICE void keep_order_of_kernels() {
    if (block_index() == 0) {
        wait_for_earlier_kernels();
    }
}

// Returns the cell and position of the task's key number `key`. Past the task's end the cell is -1, because a cell that
// no sequence wrote may hold anything and must not be read.
GGML_PAGED_DEVICE Key find_key(const int32_t * tables, const Task & task, int key) {
    if (key >= task.key_end) {
        return {-1, 0};
    }
    const unsigned index = key;
    const auto within = static_cast<int>(index % page_keys);
    const Key page = (&load<Key>(tables + task.pages_at))[index / page_keys];
    return page.cell >= 0 ? Key{page.cell + within, page.position + within} : (&load<Key>(tables + ~page.cell))[within];
}

// find_page and cell_in_page find the same cell as find_key, in two steps, so that other work can hide the latency of
// the first load.
GGML_PAGED_DEVICE int find_page(const int32_t * tables, const Task & task, int key) {
    const unsigned index = std::min(key, task.key_end - 1);
    return (&load<Key>(tables + task.pages_at))[index / page_keys].cell;
}

GGML_PAGED_DEVICE int cell_in_page(const int32_t * tables, const Task & task, int key, int page) {
    const auto within = static_cast<int>(static_cast<unsigned>(key) % page_keys);
    return key >= task.key_end ? -1 : page >= 0 ? page + within : (&load<Key>(tables + ~page))[within].cell;
}

// A row is one (query, head) pair of a task. A row that only pads a tile sees no key, and its head is -1.
struct Row {
    int32_t query;
    int32_t head;
    int32_t position;
    int32_t key_begin;
    int32_t key_end;
    int32_t state;

    GGML_PAGED_DEVICE bool exists() const { return head >= 0; }
    GGML_PAGED_DEVICE bool sees(int key) const { return (key >= key_begin) & (key < key_end); }
};

GGML_PAGED_DEVICE int row_count(const Grid & grid, const Task & task) {
    return task.query_count * grid.slice_heads;
}

GGML_PAGED_DEVICE Row find_row(const Arguments & a, const Task & task, int row) {
    const int in_group = block_slice(a.grid) * a.grid.slice_heads + row % a.grid.slice_heads;
    if (row >= row_count(a.grid, task) || in_group >= a.grid.group) {
        return {0, -1, 0, 0, 0, no_state};
    }
    const TaskQuery query = (&load<TaskQuery>(a.tables + task.queries_at))[row / a.grid.slice_heads];
    return {query.row,
            block_kv_head(a.grid) * a.grid.group + in_group,
            query.position,
            query.key_begin,
            std::min(query.key_end, task.key_end),
            query.state == no_state ? no_state : query.state + task.split};
}

GGML_PAGED_DEVICE const float * query_of(const Arguments & a, const Row & row) {
    return &load<float>(a.q + row.query * a.q_row_stride + row.head * a.q_head_stride);
}

// Returns the row's ALiBi slope, scaled to base 2 as the scores are.
GGML_PAGED_DEVICE float slope_of(const Arguments & a, const Row & row) {
    return row.exists() ? a.slopes[row.head] * to_base_2 : 0;
}

GGML_PAGED_DEVICE float distance(const Row & row, int position) {
    return fabsf(static_cast<float>(row.position - position));
}

// Returns the factor that turns a head's weighted sum of values into its result. The attention sink joins the softmax
// here, so it counts once however many tasks the query has.
GGML_PAGED_DEVICE float normaliser(const Arguments & a, int head, SoftmaxStats stats) {
    const float sink = a.sinks != nullptr ? a.sinks[head] * to_base_2 : -INFINITY;
    const float max = fmaxf(stats.max, sink);
    const float rescale = power_of_2(stats.max - max);
    const float sum = stats.sum * rescale + power_of_2(sink - max);
    return sum == 0 ? 0 : rescale * reciprocal(sum);
}

// The caller multiplies a row's sums by `factor`, and stores them at `values`.
struct Output {
    float * values;
    float factor;
};

// Returns where a finished row goes: to the result, or to a softmax state for the merge kernel. Of the threads that
// share the row, exactly one must pass true for `leader`, and that thread stores `stats`.
GGML_PAGED_DEVICE Output finish_row(const Arguments & a, const Row & row, SoftmaxStats stats, bool leader) {
    if (row.state == no_state) {
        const size_t index = static_cast<size_t>(row.query) * a.grid.heads + row.head;
        return {a.result + index * a.v.dim, normaliser(a, row.head, stats)};
    }
    const size_t index = static_cast<size_t>(row.state) * a.grid.heads + row.head;
    if (leader) {
        a.state_stats[index] = stats;
    }
    return {a.state_values + index * a.v.dim, 1};
}

} // namespace ggml_paged::gpu
