// Paged attention: attention over a KV cache that lies in scattered blocks. Set a plan once for each batch, and run the
// op once for each layer.
//
// A "slot" in the names below is a cell: one token's row of K or V. It is not a llama-server slot.
#ifndef GGML_PAGED_ATTENTION_H
#define GGML_PAGED_ATTENTION_H

#include "ggml_paged/common.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_context;
struct ggml_tensor;

// A plan holds which keys each query attends to, how the work is divided among threads, and their scratch memory. Any
// number of layers may use one plan, but only one graph may be computing with it at a time.
struct ggml_paged_plan;

// The shape of a plan is fixed, so that a graph built on it serves batch after batch.
struct ggml_paged_plan_params {
    size_t size;
    int32_t queries; // rows of q; rows that a batch leaves unused come out as zeros
    int32_t slots;   // cells, or rows, of k and v
    int32_t heads;   // at most 1,024, and a multiple of kv_heads
    int32_t kv_heads;
    int32_t k_dim;       // at most 4,096
    int32_t v_dim;       // at most 4,096
    int32_t window;      // A query attends back to `window - 1` positions before its own. 0 means no sliding window.
    int32_t threads;     // At most this many threads take part, up to 512. 0 means one for each core.
    bool causal;         // If true, the default, a query attends to no later position.
    const char * kernel; // See ggml_paged_kernel_name. NULL means $GGML_PAGED_KERNEL, or else the fastest kernel.

    // If set, the counter is incremented each time the op runs on this plan. Replays of a CUDA graph are not counted.
    int64_t * run_counter;

    int32_t cuda_device; // The op runs on this GPU (see cuda.h). -1, the default, means the CPU.
    int64_t chunk;       // A query attends only within its own chunk of this many positions. 0 means no chunks.

    // Makes the op batch-invariant: a query's result has the same bits whatever else is in the batch, and for any
    // number of threads. Only the CPU supports it. Positions must be below 2^30, and a sequence's positions must be
    // consecutive from its first query in the batch to its last key.
    bool exact;
};

GGML_PAGED_API void ggml_paged_plan_defaults(struct ggml_paged_plan_params * params, size_t size);

// A new plan has an empty batch.
GGML_PAGED_API enum ggml_paged_status ggml_paged_plan_create(const struct ggml_paged_plan_params * params,
                                                             struct ggml_paged_plan ** plan);
GGML_PAGED_API void ggml_paged_plan_free(struct ggml_paged_plan * plan);

// Plans a batch whose sequences lie end to end in q. A sequence's queries are its last tokens.
//   block_tables [sequences][max_blocks]: entries past a sequence's length, or before its window or chunk, are
//                ignored, and so is the table of a sequence with no queries
//   kv_lens      [sequences]
//   q_lens       [sequences], or NULL for one query each
GGML_PAGED_API enum ggml_paged_status ggml_paged_plan_set_tables(struct ggml_paged_plan * plan, int32_t sequences,
                                                                 const int32_t * block_tables, int32_t max_blocks,
                                                                 int32_t block_size, const int32_t * kv_lens,
                                                                 const int32_t * q_lens);

// Plans a batch whose queries come in any order, over KV that may have holes.
//   run_counts      [sequences]
//   runs            [sum of run_counts]: sequence after sequence, each in position order
//   query_sequences [queries]: indices into run_counts
//   query_positions [queries]
GGML_PAGED_API enum ggml_paged_status ggml_paged_plan_set_runs(struct ggml_paged_plan * plan, int32_t sequences,
                                                               const int32_t * run_counts,
                                                               const struct ggml_paged_run * runs, int32_t queries,
                                                               const int32_t * query_sequences,
                                                               const int32_t * query_positions);

// Returns the name of the plan's kernel. On a GPU, that is the kernel chosen for the latest node or arrays:
// "cuda-tensor" or "cuda-plain".
GGML_PAGED_API const char * ggml_paged_plan_kernel(const struct ggml_paged_plan * plan);

// Lists the kernels that this CPU can run, fastest first and "reference" last. Returns NULL past the end.
GGML_PAGED_API const char * ggml_paged_kernel_name(int32_t index);

struct ggml_paged_attention_params {
    size_t size;
    float scale;                       // NaN, the default, means 1 / sqrt(k_dim).
    float softcap;                     // A score becomes softcap * tanh(score / softcap). 0 means no cap.
    struct ggml_tensor * alibi_slopes; // f32 [heads] or NULL: slope * distance is subtracted from each score
    struct ggml_tensor * sinks;        // f32 [heads] or NULL: the score of one more key, whose V is zero
    struct ggml_tensor * cuda_tables;  // for a plan on a GPU; see cuda.h
};

GGML_PAGED_API void ggml_paged_attention_defaults(struct ggml_paged_attention_params * params, size_t size);

// Adds the op to `ctx`. It reads `plan` when the graph is computed, so the plan must outlive the graph.
//   q      f32 [k_dim, heads, queries]
//   k          [k_dim, kv_heads, slots]  any type that ggml can convert to f32; fastest in f32, f16, bf16, q8_0 or q4_0
//   v          [v_dim, kv_heads, slots]
//   result f32 [v_dim, heads, queries]   zeros for a query that sees no key
// Each may be a view, as long as its first dimension is contiguous. `params` may be NULL.
// Returns NULL on failure; ggml_paged_last_error() says why.
GGML_PAGED_API struct ggml_tensor * ggml_paged_attention(struct ggml_context * ctx, struct ggml_tensor * q,
                                                         struct ggml_tensor * k, struct ggml_tensor * v,
                                                         struct ggml_paged_plan * plan,
                                                         const struct ggml_paged_attention_params * params);

// Holds the op's operands as plain arrays, for callers who have no ggml graph. The shapes are those of
// ggml_paged_attention. The arrays must lie on the plan's device, except that the slopes and sinks of a plan on a GPU
// may also lie on the host.
struct ggml_paged_arrays {
    size_t size;
    const float * q; // contiguous
    const void * k;
    const void * v;
    const char * k_type; // ggml's name for the type; default "f16"
    const char * v_type;
    size_t k_head_stride; // Strides are in bytes, and 0 means contiguous.
    size_t k_slot_stride; // from one cell to the next
    size_t v_head_stride;
    size_t v_slot_stride;
    const float * alibi_slopes;
    const float * sinks;
    float scale;
    float softcap;
    void * cuda_stream; // a cudaStream_t, for a plan on a GPU
};

GGML_PAGED_API void ggml_paged_arrays_defaults(struct ggml_paged_arrays * arrays, size_t size);

// Runs the op once. `result` is contiguous. On a GPU the call returns once the work is on the stream.
GGML_PAGED_API enum ggml_paged_status
ggml_paged_attention_compute(struct ggml_paged_plan * plan, const struct ggml_paged_arrays * arrays, float * result);

#ifdef __cplusplus
}
#endif

#endif
