#include "cpp/server/page/props.h"

#include "cpp/common/stopwatch.h"
#include "cpp/common/version.h"
#include "cpp/llama/options.h"
#include "cpp/server/hooks/ggml-paged-requests.h"

namespace ggml_paged {
namespace {

json as_json(const Histogram & histogram) {
    json counts = json::array();
    for (const int64_t count : histogram.counts) {
        counts.push_back(count);
    }
    return counts;
}

json as_json(const Activity::Request & request) {
    json row = json::object();
    row["task"] = request.task;
    if (request.is_secret) {
        return row;
    }
    row["age_seconds"] = now_in_seconds() - request.received;
    row["prompt_tokens"] = request.prompt_tokens;
    row["reused_tokens"] = request.cache.reused;
    row["new_tokens"] = request.new_tokens;
    if (request.cache.miss != nullptr) {
        row["miss"] = request.cache.miss;
    }
    if (request.first_token) {
        row["first_token_seconds"] = *request.first_token - request.received;
    }
    return row;
}

json as_json(const Activity::Figures & figures) {
    const ServerStats & stats = figures.stats;
    json all = json::object();
    for (const auto & [name, value] : std::initializer_list<std::pair<const char *, int64_t>>{
             {"blocks", stats.blocks},
             {"block_size", stats.block_size},
             {"block_bytes", stats.block_bytes},
             {"blocks_used", stats.used_blocks},
             {"blocks_shared", stats.shared_blocks},
             {"blocks_cached", stats.cached_blocks()},
             {"swap_bytes", stats.swap_bytes},
             {"swap_budget_bytes", stats.swap_budget_bytes},
             {"snapshot_bytes", stats.snapshot_bytes},
             {"snapshot_budget_bytes", stats.snapshot_budget_bytes},
             {"store_bytes", stats.store_bytes},
             {"store_budget_bytes", stats.store_budget_bytes},
             {"running", stats.running},
             {"waiting", stats.waiting},
             {"preemptions", stats.preemptions},
             {"prefilled_tokens", stats.prefilled_tokens},
             {"reused_tokens", stats.cached_tokens},
         }) {
        all[name] = value;
    }
    all["bucket_seconds"] = json::array();
    for (const double bound : Histogram::upper_bounds) {
        all["bucket_seconds"].push_back(bound);
    }
    all["first_token_counts"] = as_json(stats.latencies.first_token);
    all["between_tokens_counts"] = as_json(stats.latencies.between_tokens);
    all["requests"] = json::array();
    for (const Activity::Request & request : figures.requests) {
        all["requests"].push_back(as_json(request));
    }
    return all;
}

} // namespace

Activity & server_activity() {
    static Activity activity;
    return activity;
}

void hooks::add_props(json & props, const common_params & params) {
    if (!default_options().enabled) {
        return;
    }
    props["ggml_paged"] = version();
    props["kv_require_salt"] = params.paged.requires_salt;
    if (params.endpoint_metrics) {
        props["kv_paged"] = as_json(server_activity().figures());
    }
}

} // namespace ggml_paged
