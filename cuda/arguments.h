// What a launch is given. Plain data, shared by the host and the card.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ggml_paged::gpu {

// The types in which llama.cpp keeps a cache.
enum class Type : uint8_t { f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, iq4_nl, f8_e4m3 };

// K or V.
struct Rows {
    const char * data;
    size_t head_stride; // bytes
    size_t cell_stride;
    int32_t head_bytes;
    int32_t dim;
    Type type;
};

// A task's rows are its (query, head of the group) pairs. Their sums stay in registers, which sets the limit.
constexpr int32_t task_rows(int32_t dim) {
    return dim <= 128 ? 128 : 64;
}

// The blocks that a multiprocessor is meant to hold at once.
constexpr int32_t resident_blocks = 2;

// Depends on the plan's shape and on the card, never on the batch. There is a block for each lane, KV head and slice.
struct Grid {
    int32_t queries;
    int32_t heads;
    int32_t kv_heads;
    int32_t group;       // heads / kv_heads
    int32_t slices;      // more than one only if a group has more heads than a task has rows
    int32_t slice_heads; // of the group
    int32_t lanes;       // each is a list of tasks
    int32_t states;      // the most that a batch leaves for the merge
};

// Scores are in base 2.
struct alignas(8) Weight {
    float max;
    float sum; // of 2^(score - max)
};

struct Arguments {
    Grid grid;
    const int32_t * tables;
    const char * q;
    size_t q_head_stride; // bytes
    size_t q_row_stride;
    Rows k;
    Rows v;
    float scale;
    float softcap;          // 0: none
    const float * slopes;   // [heads] or null
    const float * sinks;    // [heads] or null
    float * result;         // [queries][heads][v.dim]
    float * state_values;   // [states][heads][v.dim]: sum of 2^(score - max) * v
    Weight * state_weights; // [states][heads]
};

// One layer's K or V, for moving whole blocks.
struct PoolTensor {
    char * data;
    size_t slot_bytes;
    size_t host_offset; // within a block of the host's store
};

// The list travels as a kernel argument, so that a move needs no upload.
struct Moves {
    static constexpr int32_t capacity = 256;

    enum class Kind : uint8_t { copy, to_host, from_host };

    struct Move {
        int32_t from_block;
        int32_t to_block;
        int32_t tokens;
    };

    Kind kind;
    const PoolTensor * tensors;
    int32_t tensor_count;
    int32_t block_size;
    char * host; // pinned, so the card can address it
    size_t host_block_bytes;
    int32_t count;
    Move list[capacity];
};

} // namespace ggml_paged::gpu
