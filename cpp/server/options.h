// The fields that llama.cpp's own structs gain. Most of its programs include this file, so it holds little else.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace ggml_paged {

struct Echo;

// The values of llama-server's --kv-* flags.
struct ServerOptions {
    float watermark = 0.01F;
    int32_t swap_mib = -1;     // With -1 the size follows from --cache-ram and the available memory.
    int32_t snapshot_mib = -1; // With -1 the snapshots take a share of that size.
    std::string store;
    int32_t store_mib = 8192;
    int32_t queue = 1000;
    bool requires_salt = false;
    int32_t target_tbt_ms = -1; // With -1 the target follows from the times of the steps.
};

// The fields of an HTTP request that stock does not have.
struct RequestOptions {
    std::string salt;
    int32_t priority = 0;
    int64_t arrival = 0; // The dispatcher sets this from Planner::arrival. A higher priority makes it earlier.
    double received = 0; // The dispatcher sets this to now_in_seconds() as it queues the task.
    std::shared_ptr<Echo> echo;
    std::vector<int32_t> prediction;
};

// What a slot may put into this step's batch. The default sets no limit, as in stock.
struct SlotBudget {
    bool waits = false; // The server skips the slot in this step.
    int32_t prompt_tokens = INT32_MAX;
    int32_t drafts = INT32_MAX;
};

namespace hooks {

// llama-bench has a parser of its own. Returns true, and turns paging on, for --kv-paged and --kv-exact.
bool takes_flag(const std::string & argument);

} // namespace hooks

} // namespace ggml_paged
