// What a kernel is given. Plain data alone, because the kernels are compiled for several instruction sets.
#pragma once

#include "ggml_paged/common.h"

namespace ggml_paged {

// The part of a plan's parameters that the work depends on.
struct Shape {
    int32_t queries;
    int32_t cells;
    int32_t heads;
    int32_t kv_heads;
    int32_t group; // heads / kv_heads
    int32_t k_dim;
    int32_t v_dim;
    int32_t window;
    int32_t chunk;
    int32_t threads;
    bool causal;
    bool exact;
};

// K or V.
struct Rows {
    enum class Type : uint8_t { f16, bf16, f32, q8_0, q4_0, other };

    const char * data;
    size_t head_stride; // bytes
    size_t cell_stride;
    size_t head_bytes;
    int32_t dim;
    Type type;
    void (*to_float)(const void * from, float * to, int64_t count);
};

struct Operands {
    const char * q;
    size_t q_head_stride; // bytes
    size_t q_row_stride;
    Rows k;
    Rows v;
    float scale;
    float softcap;        // 0: none
    const float * slopes; // [heads] or null
    const float * sinks;  // [heads] or null
    float * result;       // [queries][heads][v_dim]
};

// A sequence's keys are numbered in position order, and a query sees one range of them.
struct Query {
    int32_t row; // of q and of the result
    int32_t sequence;
    int32_t position;
    int32_t key_begin;
    int32_t key_end;
};

// Some queries, against a range of keys that their sequences share, for a range of KV heads. Both ends of the queries'
// own ranges rise from each to the next.
// A (query, head of the group) pair is a "row": all rows of a KV head share each K and V vector that is loaded.
struct Task {
    const Query * queries;
    int32_t query_count;
    int32_t key_begin;
    int32_t key_end;
    int32_t head_begin;
    int32_t head_end;
    const ggml_paged_run * run; // holds key_begin, `run_offset` tokens in
    int32_t run_offset;
};

// A task of fewer rows than this is bound by memory, and one of more by arithmetic. Each kind has its own loop.
constexpr int32_t prefill_task_rows = 16;

// A task has at most this many rows, unless a single query has more.
constexpr int32_t max_task_rows = 192;

// In exact mode a key's number is its position, and each query's keys are cut into the same parts in any batch. Each
// part gives a softmax state, and those are folded together in order. Later parts are longer, so that there are few.
static constexpr int32_t exact_part_keys(int32_t key) {
    int32_t keys = 512;
    while (key / 16 >= keys) {
        keys *= 2;
    }
    return keys;
}

static constexpr int32_t exact_part_begin(int32_t key) {
    return key / exact_part_keys(key) * exact_part_keys(key);
}

// Floats in a cache line. Buffers and their rows are padded to it, which is a whole number of vectors on any machine.
constexpr int32_t line_floats = 16;

constexpr float log2_e = 1.44269504088896341F;

// A kernel leaves one softmax state for each row, laid out [KV head][query][head of the group]. A state is one line
// that starts with the two fields below, then the values: sum of 2^(score - max) * v. Scores are in base 2.
constexpr int32_t state_max = 0; // `no_score` if the row saw no key
constexpr int32_t state_sum = 1; // of 2^(score - max)
constexpr int32_t state_values = line_floats;

// Finite, so that subtracting it from a masked score of -infinity gives no NaN.
constexpr float no_score = -1e37F;

static constexpr size_t padded(int32_t floats) {
    return static_cast<size_t>(floats + line_floats - 1) / line_floats * line_floats;
}

static constexpr size_t state_floats(const Shape & shape) {
    return state_values + padded(shape.v_dim);
}

static constexpr int32_t most_rows(const Shape & shape) {
    return shape.group > max_task_rows ? shape.group : max_task_rows;
}

// result[row][i] = x[row] . weights[i], for `i` from `first` to before `last`.
struct Product {
    Rows weights; // f32, f16 or bf16: `cell_stride` apart, of any `dim`
    int64_t first;
    int64_t last;
    const float * x;
    size_t x_stride; // in floats
    int64_t rows;
    float * result;
    size_t result_stride;
};

struct Kernel {
    const char * name;
    int32_t dim_multiple; // a head of another size is converted to f32 first, which is slower
    size_t (*scratch_floats)(const Shape & shape);

    // `scratch` and `states` are aligned to a line. Null for the reference, which takes no tasks.
    void (*run)(const Shape & shape, const Operands & operands, const Task & task, float * scratch, float * states);

    // For exact mode. Adds the states of a query's next part to those of its parts so far, for one KV head.
    void (*fold)(const Shape & shape, float * states, const float * next);

    // For exact mode too: each value depends on its two vectors alone, which ggml's products do not promise.
    void (*multiply)(const Product & product);
};

} // namespace ggml_paged
