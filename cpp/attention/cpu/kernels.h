// The CPU attention kernels: the task that a kernel computes, and how a plan chooses its kernel.
#pragma once

#include "cpp/attention/operands.h"

#include <vector>

namespace ggml_paged {

// A task computes some queries against a range of keys that their sequences share, for a range of KV heads. From each
// query to the next, neither `key_begin` nor `key_end` may decrease.
//
// A "row" is one query with one of the query heads that share a KV head. All rows of a KV head use each K and V vector
// that is loaded.
struct Task {
    const Query * queries;
    int32_t query_count;
    int32_t key_begin;
    int32_t key_end;
    int32_t head_begin;
    int32_t head_end;
    const ggml_paged_run * run; // The key `key_begin` lies `run_offset` cells into this run.
    int32_t run_offset;
};

// A task with fewer rows than this is memory-bound, and runs in decode.h. Any other task is compute-bound, and runs in
// prefill.h.
constexpr int32_t prefill_task_rows = 16;

// A task has at most this many rows, unless a single query has more.
constexpr int32_t max_task_rows = 192;

static constexpr int32_t most_rows(const Shape & shape) {
    return shape.group > max_task_rows ? shape.group : max_task_rows;
}

struct Kernel {
    const char * name;
    int32_t dim_multiple; // A head whose size is no multiple of this is converted to f32 first, which is slower.
    size_t (*scratch_floats)(const Shape & shape);

    // Writes a softmax state (see state.h) for each row, as [KV head][query][head of the group]. `scratch` and `states`
    // must start on a cache line. This pointer is null for the reference, which takes no tasks.
    void (*run)(const Shape & shape, const Operands & operands, const Task & task, float * scratch, float * states);

    // In exact mode, merges the states of a query's next split into the states of its earlier splits, for one KV head.
    void (*merge_states)(const Shape & shape, float * states, const float * next);
};

// Returns the kernels that this CPU can run, fastest first and the reference last.
const std::vector<Kernel> & available_kernels();

// Returns the kernel called `name`. If `name` is null, returns the kernel that GGML_PAGED_KERNEL names, or else the
// fastest kernel for the shape. Throws if this CPU cannot run the named kernel.
const Kernel & choose_kernel(const char * name, const Shape & shape);

} // namespace ggml_paged
