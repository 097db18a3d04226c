// What the server's policy needs to know of llama-server's configuration.
#pragma once

#include "cpp/server/options.h"

struct common_params;
struct llama_context;

namespace ggml_paged {

struct ServerSetup {
    ServerOptions options;
    int32_t cache_ram_mib = 0;    // --cache-ram
    float slot_similarity = 0;    // --slot-prompt-similarity
    bool saves_slots = false;     // --slot-save-path
    bool reports_metrics = false; // --metrics
    bool swa_full = false;        // --swa-full
    bool exact = false;           // --kv-exact
    bool has_projector = false;   // --mmproj
    bool makes_decisions = false; // The model serves /v1/systemone.

    // The key that binds the store's files to this model. It is empty if there is no store.
    std::string model_id;
};

ServerSetup setup_of(const common_params & params, llama_context & context, bool has_projector, bool makes_decisions);

} // namespace ggml_paged
