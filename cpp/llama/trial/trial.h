// Runs our kernel beside ggml's flash attention on a GPU. A layer's attention is ours only for the kinds of batch on
// which our kernel gave the same results in less time.
#pragma once

#include "cpp/llama/trial/verdict.h"
#include "ggml_paged/attention.h"

#include <ggml-backend.h>

namespace ggml_paged {

// Describes a layer's attention, apart from its batch.
struct TrialShape {
    ggml_paged_plan_params plan; // Its queries and slots are not read.
    ggml_type k_type;
    ggml_type v_type;
    float scale;
    float softcap;
    float max_alibi_bias; // 0 means no ALiBi.
    bool has_sinks;
};

// Throws Error with GGML_PAGED_UNSUPPORTED if our kernel cannot take the shape at all, and with
// GGML_PAGED_OUT_OF_MEMORY if the GPU has no room for the trial. A kernel that faults may end the process.
Verdict run_trial(ggml_backend_dev_t gpu, const TrialShape & shape);

// Throws Error with GGML_PAGED_UNSUPPORTED unless the back end takes the node behind `output`, the op's result.
void require_hooks(ggml_backend_t backend, const ggml_tensor & output);

} // namespace ggml_paged
