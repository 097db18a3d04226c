// How a matrix product hands itself over to exact mode. The node carries the function, so ggml-cpu links nothing of
// ours.
#ifndef GGML_PAGED_CPU_TAG_H
#define GGML_PAGED_CPU_TAG_H

#include <ggml.h>

// One of the threads that compute a node. All of them must make the same calls.
struct ggml_paged_cpu_thread {
    int index;
    int count;
    const void * params; // ggml's
    void (*wait)(const struct ggml_paged_cpu_thread * thread);

    // As ggml would, or by its reference path. `work` stands in for the graph's scratch memory, unless it is NULL.
    void (*compute)(const struct ggml_paged_cpu_thread * thread, struct ggml_tensor * node, bool reference, void * work,
                    size_t work_bytes);
};

// At the end of op_params, which a product leaves unused.
struct ggml_paged_cpu_tag {
    void (*run)(const struct ggml_paged_cpu_thread * thread, const struct ggml_tensor * node, void * data);
    void * data;
    uint64_t magic;
};

#define GGML_PAGED_CPU_MAGIC 0x5041474520435055 // "PAGE CPU"
#define GGML_PAGED_CPU_TAG_OFFSET (GGML_MAX_OP_PARAMS - sizeof(struct ggml_paged_cpu_tag))

#endif
