// The hook of ggml-cpu.c, which hands a tagged matmul or indexer to the function that its node carries.
#pragma once

#include "../../matmul/tag.h"
#include "ggml-cpu-impl.h"

#include <string.h>

static void ggml_compute_forward(struct ggml_compute_params * params, struct ggml_tensor * tensor);

static void ggml_paged_cpu_wait(const struct ggml_paged_cpu_thread * thread) {
    ggml_barrier(((const struct ggml_compute_params *)thread->params)->threadpool);
}

static void ggml_paged_cpu_compute(const struct ggml_paged_cpu_thread * thread, struct ggml_tensor * node,
                                   bool reference, void * work, size_t work_bytes) {
    struct ggml_compute_params params = *(const struct ggml_compute_params *)thread->params;
    params.ith = thread->index;
    params.nth = thread->count;
    params.use_ref = reference;
    if (work != NULL) {
        params.wdata = work;
        params.wsize = work_bytes;
    }
    ggml_compute_forward(&params, node);
}

// Returns true if the node is tagged, and has then been computed.
static inline bool ggml_paged_cpu_takes(const struct ggml_compute_params * params, const struct ggml_tensor * node) {
    const uint64_t mark = ggml_paged_cpu_mark_of(node);
    if (memcmp(node->padding, &mark, sizeof(mark)) != 0) {
        return false;
    }
    struct ggml_paged_cpu_tag tag;
    memcpy(&tag, (const char *)node->op_params + GGML_PAGED_CPU_TAG_OFFSET, sizeof(tag));
    const struct ggml_paged_cpu_thread thread = {params->ith, params->nth, params, ggml_paged_cpu_wait,
                                                 ggml_paged_cpu_compute};
    tag.run(&thread, node, tag.data);
    return true;
}
