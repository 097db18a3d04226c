// The lines that llama-server's /metrics gains.
#pragma once

#include "ggml_paged/common.h"

#include <string>

namespace ggml_paged {

// The help texts in metrics.cpp describe the fields.
struct ServerStats {
    int64_t blocks = 0;
    int64_t block_size = 0;
    int64_t used_blocks = 0;
    int64_t free_blocks = 0;
    int64_t running = 0;
    int64_t peak_running = 0;
    int64_t waiting = 0;
    int64_t refused = 0;
    int64_t preemptions = 0;
    int64_t recomputed_tokens = 0;
    int64_t prefilled_tokens = 0;
    int64_t cached_tokens = 0;
    int64_t swap_bytes = 0;
    int64_t store_bytes = 0;
    int64_t snapshots = 0;
    int64_t snapshot_bytes = 0;
    int64_t snapshot_budget_bytes = 0;
    int64_t swapped_out_bytes = 0;
    int64_t swapped_in_bytes = 0;
    int64_t op_runs = 0;
};

// Adds the counters from before the server last slept.
GGML_PAGED_API void add_earlier(ServerStats & stats, const ServerStats & earlier);

// Returns Prometheus's text format, or nothing for a server without the flag, which has no blocks.
GGML_PAGED_API std::string as_metrics(const ServerStats & stats);

} // namespace ggml_paged
