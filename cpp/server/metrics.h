// Declares the metrics that we add to llama-server's /metrics.
#pragma once

#include "ggml_paged/common.h"

#include <algorithm>
#include <array>
#include <string>

namespace ggml_paged {

struct Histogram {
    static constexpr std::array upper_bounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1,  0.15,  0.25, 0.5,
                                                0.75,  1.0,    2.5,   5.0,  10.0,  20.0, 40.0,  80.0, 160.0, 640.0};

    void observe(double seconds);

    std::array<int64_t, upper_bounds.size() + 1> counts{}; // Counts are not cumulative. The last bucket is +Inf.
    double sum = 0;
};

struct Latencies {
    Histogram first_token;
    Histogram between_tokens;
    Histogram queue;
};

// Says how much of one request's prompt was reused, and why no more was.
struct CacheReport {
    int32_t matched = -1; // An earlier request of the same scope had this many tokens. It is -1 without the flag.
    int32_t reused = 0;
    const char * miss = nullptr; // This is "diverged", "evicted", "no snapshot", "private" or null.
};

// The help texts in metrics.cpp describe the fields.
struct ServerStats {
    int64_t blocks = 0;
    int64_t block_size = 0;
    int64_t block_bytes = 0;
    int64_t used_blocks = 0;
    int64_t shared_blocks = 0;
    int64_t free_blocks = 0;
    int64_t running = 0;
    int64_t peak_running = 0;
    int64_t waiting = 0;
    int64_t refused = 0;
    int64_t preemptions = 0;
    int64_t recomputed_tokens = 0;
    int64_t prefilled_tokens = 0;
    int64_t cached_tokens = 0;
    int64_t on_demand_bytes = 0;
    int64_t swap_bytes = 0;
    int64_t swap_budget_bytes = 0;
    int64_t store_bytes = 0;
    int64_t store_budget_bytes = 0;
    int64_t snapshots = 0;
    int64_t snapshot_bytes = 0;
    int64_t snapshot_budget_bytes = 0;
    int64_t swapped_out_bytes = 0;
    int64_t swapped_in_bytes = 0;
    int64_t op_runs = 0;
    Latencies latencies;

    int64_t cached_blocks() const { return std::max<int64_t>(0, blocks - used_blocks - free_blocks); }
};

// Adds to `stats` the counters from before the server last slept, so that they never go down.
GGML_PAGED_API void add_earlier(ServerStats & stats, const ServerStats & earlier);

// Returns Prometheus's text format, or nothing for a server without the flag, which has no blocks.
GGML_PAGED_API std::string as_metrics(const ServerStats & stats);

} // namespace ggml_paged
