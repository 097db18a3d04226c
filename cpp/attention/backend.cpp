// What all back ends share: the checks of a plan's parameters, and the run counter.
#include "cpp/attention/backend.h"

#include "cpp/attention/reference.h"
#include "cpp/common/arguments.h"
#include "cpp/common/threads.h"

using namespace ggml_paged;

namespace {

constexpr int32_t max_heads = 1024;
constexpr int32_t max_queries = 1 << 20;

Shape checked_shape(const ggml_paged_plan_params & params) {
    require_range(params.queries, 1, max_queries, "queries");
    require_at_least(params.slots, 1, "slots");
    require_range(params.heads, 1, max_heads, "heads");
    require_range(params.kv_heads, 1, max_heads, "kv_heads");
    require_range(params.k_dim, 1, max_head_dim, "k_dim");
    require_range(params.v_dim, 1, max_head_dim, "v_dim");
    require_at_least(params.window, 0, "window");
    require_range(params.chunk, 0, INT32_MAX, "chunk");
    if (params.heads % params.kv_heads != 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, params.heads, " heads cannot be grouped evenly over ", params.kv_heads,
             " KV heads");
    }
    return {params.queries,
            params.slots,
            params.heads,
            params.kv_heads,
            params.heads / params.kv_heads,
            params.k_dim,
            params.v_dim,
            params.window,
            static_cast<int32_t>(params.chunk),
            resolve_threads(params.threads),
            params.causal,
            params.exact};
}

} // namespace

ggml_paged_plan::ggml_paged_plan(const ggml_paged_plan_params & params)
    : shape_(checked_shape(params)), run_counter_(params.run_counter) {}

void ggml_paged_plan::count_run() const {
    if (run_counter_ != nullptr) {
        ++*run_counter_;
    }
}
