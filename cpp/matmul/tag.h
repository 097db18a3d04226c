// The tag that makes ggml-cpu pass a matmul node to one of our strategies. The node carries a pointer to the function,
// so ggml-cpu links nothing of ours.
#ifndef GGML_PAGED_CPU_TAG_H
#define GGML_PAGED_CPU_TAG_H

#include <ggml.h>

// Describes one of the threads that compute a node. All of those threads must make the same calls.
struct ggml_paged_cpu_thread {
    int index;
    int count;
    const void * params;                                       // ggml's ggml_compute_params
    void (*wait)(const struct ggml_paged_cpu_thread * thread); // ggml_barrier

    // Computes `node` as ggml would, or by ggml's reference path. Unless `work` is NULL, it replaces the graph's
    // scratch memory.
    void (*compute)(const struct ggml_paged_cpu_thread * thread, struct ggml_tensor * node, bool reference, void * work,
                    size_t work_bytes);
};

// The tag lies at the end of the node's op_params, which a matmul leaves unused.
struct ggml_paged_cpu_tag {
    void (*run)(const struct ggml_paged_cpu_thread * thread, const struct ggml_tensor * node, void * data);
    void * data;
};

#define GGML_PAGED_CPU_TAG_OFFSET (GGML_MAX_OP_PARAMS - sizeof(struct ggml_paged_cpu_tag))

// rpc-server takes a node's op_params from the network, so they prove nothing. A tag counts only if the node's padding,
// which ggml zeroes and never copies or sends, holds this value. It depends on the node's address in this process.
static inline uint64_t ggml_paged_cpu_mark_of(const struct ggml_tensor * node) {
    return (uint64_t)(uintptr_t)node ^ 0x5041474520435055; // "PAGE CPU"
}

#endif
