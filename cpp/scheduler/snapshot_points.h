// Chooses where in a prompt to take snapshots. Each costs a copy and may cost a step, so they are taken only where a
// later request is likely to resume. The end of an answer and a preemption get a snapshot too, and cost no step.
#pragma once

#include "cpp/scheduler/kv_manager.h"

namespace ggml_paged {

// Sets the points of a request that has just started, and whose KV others may reuse.
GGML_PAGED_API void choose_snapshot_points(const Coordinator & cache, const Start & start, Request & request);

} // namespace ggml_paged
