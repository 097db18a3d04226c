// Defines the arguments of each kernel launch, as plain data that the host and the GPU share.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ggml_paged::gpu {

// These are the types in which llama.cpp can keep a KV cache.
enum class Type : uint8_t { f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, iq4_nl, f8_e4m3 };

// Describes one layer's K or V in GPU memory. A cell is one token's row, with all its heads.
struct KvRows {
    const char * data;
    size_t head_stride; // bytes
    size_t cell_stride; // bytes
    int32_t head_bytes;
    int32_t dim;
    Type type;
};

// Returns true for the two quantised types that the tensor-core kernel reads.
constexpr bool is_q8_0_or_q4_0(const KvRows & rows) {
    return rows.type == Type::q8_0 || rows.type == Type::q4_0;
}

// An SM (streaming multiprocessor) of sm_86, sm_89 or sm_120 has only 100 KiB of shared memory. Most of these GPUs are
// GeForces, whose tensor cores sum twice as fast in f16 as in f32.
constexpr bool is_geforce_class(int32_t architecture) {
    return architecture == 86 || architecture == 89 || architecture / 10 == 12;
}

// Returns the most rows that a task may have at head size `dim`. A row is one query with one of the query heads that
// share a KV head. The rows' sums stay in registers, which sets the limit. On a GeForce, q stays there too.
constexpr int32_t task_rows(int32_t dim, bool geforce_class) {
    return dim <= 128 && !geforce_class ? 128 : 64;
}

// The kernels' registers are limited so that an SM can hold this many thread blocks at once.
constexpr int32_t blocks_per_sm = 2;

// The launch grid depends on the plan's shape and on the GPU, and never on the batch. The kernels are persistent: the
// host spreads the tasks over a fixed number of queues, and a thread block works through one queue for one KV head.
//
// If a KV head has more query heads than a task has rows, those heads are divided into slices, one per thread block.
struct Grid {
    int32_t queries;
    int32_t heads;
    int32_t kv_heads;
    int32_t group;       // heads / kv_heads
    int32_t slices;      // per KV head
    int32_t slice_heads; // query heads per slice
    int32_t task_rows;   // at most
    int32_t queues;
    int32_t states; // the most softmax states that a batch can leave for the merge kernel
};

constexpr int32_t attention_blocks(const Grid & grid) {
    return grid.queues * grid.kv_heads * grid.slices;
}

// Holds the running maximum and denominator of one row's online softmax. Scores are in base 2.
struct alignas(8) SoftmaxStats {
    float max;
    float sum; // of 2^(score - max)
};

// The attention and merge kernels take this struct. It repeats fields of the CPU's `Operands`
// (cpp/attention/operands.h) on purpose: cuda/ must not depend on cpp/attention, and the GPU reads more KV types, calls
// no host converter, and keeps sizes in 32 bits to save registers.
struct Arguments {
    Grid grid;
    const int32_t * tables; // in the format of cuda/tables.h
    const char * q;
    size_t q_head_stride; // bytes
    size_t q_row_stride;
    KvRows k;
    KvRows v;
    float scale;
    float softcap;              // 0: none
    const float * slopes;       // [heads] or null
    const float * sinks;        // [heads] or null
    float * result;             // [queries][heads][v.dim]
    float * state_values;       // [states][heads][v.dim]: sum of 2^(score - max) * v
    SoftmaxStats * state_stats; // [states][heads]
};

// Describes one layer's K or V to the kernel that copies and swaps whole KV blocks.
struct PoolTensor {
    char * data;
    char * host; // The swapped blocks lie here, in host memory that is pinned so that the GPU can address it.
    size_t cell_bytes;
};

// Lists KV blocks to copy or swap. The list is itself the kernel's argument, so that it needs no upload.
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
    int32_t count;
    Move list[capacity];
};

} // namespace ggml_paged::gpu
