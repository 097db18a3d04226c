// The shape, operands and queries of the attention op, as every back end sees them. They are plain data, because the
// CPU kernels that read them are compiled for several instruction sets.
#pragma once

#include "ggml_paged/common.h"

namespace ggml_paged {

// A Shape holds the fields of ggml_paged_plan_params that the computation depends on, after they have been checked.
struct Shape {
    int32_t queries;
    int32_t cells; // rows of K and V, one for each token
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

// Rows describes where K or V lies in memory, and its type.
struct Rows {
    enum class Type : uint8_t { f16, bf16, f32, q8_0, q4_0, other };

    const char * data;
    size_t head_stride; // bytes
    size_t cell_stride; // bytes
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
    float softcap;        // 0 for no soft cap
    const float * slopes; // [heads] or null
    const float * sinks;  // [heads] or null
    float * result;       // [queries][heads][v_dim]
};

// A sequence's keys are numbered in position order, and a query attends to those from `key_begin` to before `key_end`.
struct Query {
    int32_t row; // of q and of the result
    int32_t sequence;
    int32_t position;
    int32_t key_begin;
    int32_t key_end;
};

// The softmax maximum of a query that has seen no key. It is finite, so that subtracting it from a masked score of
// -infinity gives no NaN.
constexpr float no_score = -1e37F;

} // namespace ggml_paged
