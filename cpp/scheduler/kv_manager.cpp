#include "cpp/scheduler/kv_manager.h"

#include <algorithm>

namespace ggml_paged {

// Waiting for another request's prefill gains nothing if no snapshot of it can be kept.
Start start_from_index(const Coordinator & cache, const Request & request, int32_t max_tokens) {
    Start start{cache.find(request.prefix, std::min(max_tokens, request.reusable()))};
    start.shares = !cache.has_state() || cache.snapshots()->max_bytes() > 0;
    return start;
}

} // namespace ggml_paged
