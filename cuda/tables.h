// Defines a planned batch as the kernels read it: one array of 32-bit words. A field whose name ends in `_at` is an
// index into that array.
//
// A replayed CUDA graph runs no host code, so everything that changes from batch to batch is here, and none of it is in
// a launch's arguments. The array starts with a Header, followed by the first Task of each queue.
#pragma once

#include <cstdint>

namespace ggml_paged::gpu {

template <typename T>
constexpr int32_t words_of = sizeof(T) / sizeof(int32_t);

struct Header {
    int32_t merges_at;
    int32_t merges;
    int32_t max_states; // in any one Merge
};

// A task is some queries against a range of keys, and it serves every KV head. The queries belong to one sequence or,
// in cascade attention, to several that share these keys. Keys are numbered from the start of the task's pages.
struct Task {
    int32_t queries_at;
    int32_t query_count; // 0 in an empty queue
    int32_t pages_at;
    int32_t key_begin;
    int32_t key_end;
    int32_t unmasked_begin; // Every query sees the keys from here to `unmasked_end`, so those keys need no mask.
    int32_t unmasked_end;
    int32_t split;   // the split-K index among the tasks that have these queries
    int32_t next_at; // the queue's next task; 0: none
};

// Marks a query whose keys are all in one task. That task writes the result itself, and leaves no state to merge.
constexpr int32_t no_state = -1;

struct TaskQuery {
    int32_t row; // of q and of the result
    int32_t position;
    int32_t key_begin;
    int32_t key_end;
    int32_t state; // where split 0 leaves its softmax state, or `no_state`
};

// A page is this many consecutive keys of a task, whatever the cache's block size is.
constexpr int32_t page_keys = 16;

// Says where a key lies. A page whose cells and positions are consecutive is stored as its first Key. Any other page
// has a negative `cell`, and its keys are listed one by one at index `~cell`. So scattered cells take more table space,
// but the keys are summed in the same order.
struct Key {
    int32_t cell;
    int32_t position;
};

// Names the softmax states to merge for one query. A query has a Merge if several tasks work on it, or if none does.
struct Merge {
    int32_t row;
    int32_t first_state;
    int32_t states;
};

constexpr int32_t first_task_at(int32_t queue) {
    return words_of<Header> + queue * words_of<Task>;
}

} // namespace ggml_paged::gpu
