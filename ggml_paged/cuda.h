// Paged attention, copy-on-write and swap on an NVIDIA GPU. In a build without CUDA, a call that needs a GPU fails with
// GGML_PAGED_UNSUPPORTED. A `device` is CUDA's number for the GPU, and a `stream` is a cudaStream_t.
#ifndef GGML_PAGED_CUDA_H
#define GGML_PAGED_CUDA_H

#include "ggml_paged/attention.h"
#include "ggml_paged/cache.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_backend_device;

// Counts the GPUs. If there is none, the call fails with the cause, and does not report 0.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cuda_device_count(int32_t * count);

// Finds CUDA's number for one of ggml-cuda's devices. Fails for a device of any other back end.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cuda_device_of(struct ggml_backend_device * backend_device,
                                                                int32_t * device);

// In a ggml graph, the kernels read the batch from a tensor, so that one captured CUDA graph serves batch after batch.
// Make that tensor an i32 vector and an input of the graph, and pass it to every layer as `cuda_tables`.

// Gives the number of elements that the plan's current batch needs in that tensor. Leave room for later batches to
// grow, because replacing the tensor means building a new graph.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cuda_tables_length(const struct ggml_paged_plan * plan,
                                                                    int64_t * length);

// Writes the plan's batch to `tables`. Call this after setting each batch, once the tensor has its memory. Fails with
// GGML_PAGED_TOO_LARGE if the tensor is too short. No kernel may write to the tensor, because the attention kernels
// read it while the previous kernel may still be running.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cuda_write_tables(const struct ggml_paged_plan * plan,
                                                                   struct ggml_tensor * tables);

// A pool copies and swaps the KV blocks of one GPU, in all its layers with one launch. It owns the pinned host memory
// that blocks are swapped to, but not the KV. With layers on several GPUs, make a pool for each and give them all the
// same calls.
struct ggml_paged_cuda_pool;

// Describes one layer's K or V: [blocks][block_size] cells, end to end. A cell is one token's row.
struct ggml_paged_cuda_tensor {
    void * data;
    size_t slot_bytes; // bytes in one cell
};

struct ggml_paged_cuda_pool_params {
    size_t size;
    const struct ggml_paged_cuda_tensor * tensors; // The pool copies this array.
    int32_t tensor_count;                          // at most 65,536
    int32_t device;
    int32_t blocks;
    int32_t block_size;  // tokens; default 16
    int64_t host_blocks; // blocks of pinned memory to swap to; default 0
};

GGML_PAGED_API void ggml_paged_cuda_pool_defaults(struct ggml_paged_cuda_pool_params * params, size_t size);

GGML_PAGED_API enum ggml_paged_status ggml_paged_cuda_pool_create(const struct ggml_paged_cuda_pool_params * params,
                                                                  struct ggml_paged_cuda_pool ** pool);

// Waits for the GPU, and frees the pool.
GGML_PAGED_API void ggml_paged_cuda_pool_free(struct ggml_paged_cuda_pool * pool);

// The next three calls return once the work is queued on the stream, so reuse no block before the stream has done that
// work. The moves of one call run in any order. A call is therefore refused if it writes a block twice, or both reads
// and writes it.

// Makes the copy-on-write copies that ggml_paged_cache_append asked for.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cuda_pool_copy(struct ggml_paged_cuda_pool * pool, int32_t count,
                                                                const struct ggml_paged_copy * copies, void * stream);

// Swapping out copies blocks[i] to host_blocks[i], and swapping in copies it back.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cuda_pool_swap_out(struct ggml_paged_cuda_pool * pool, int32_t count,
                                                                    const int32_t * blocks, const int32_t * host_blocks,
                                                                    void * stream);
GGML_PAGED_API enum ggml_paged_status ggml_paged_cuda_pool_swap_in(struct ggml_paged_cuda_pool * pool, int32_t count,
                                                                   const int32_t * blocks, const int32_t * host_blocks,
                                                                   void * stream);

// Waits until the GPU has finished all work on the stream.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cuda_wait(int32_t device, void * stream);

#ifdef __cplusplus
}
#endif

#endif
