// The fields that llama.cpp's programs gain. Most of them include this file, so it holds little else.
#pragma once

#include "ggml_paged/llama.h"

#include <cstdint>
#include <string>

namespace ggml_paged {

inline ggml_paged_llama_params default_params() {
    ggml_paged_llama_params params;
    ggml_paged_llama_defaults(&params, sizeof(params));
    return params;
}

inline bool is_enabled() {
    return default_params().enabled;
}

// llama-server's flags.
struct ServerOptions {
    float watermark = 0.01F;
    int32_t swap_mib = -1; // -1: ours to choose
    std::string store;
    int32_t store_mib = 8192;
    int32_t queue = 1000;
    bool requires_salt = false;
};

// A request's fields.
struct RequestOptions {
    std::string salt;
    int32_t priority = 0;
    int64_t arrival = 0; // by the scheduler's clock, earlier for a higher priority
};

// What a slot may put into this step's batch. The default is stock's.
struct SlotBudget {
    bool waits = false;
    int32_t prompt_tokens = INT32_MAX;
    int32_t drafts = INT32_MAX;
};

} // namespace ggml_paged
