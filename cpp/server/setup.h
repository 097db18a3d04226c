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

    // True if every slot's KV follows from its tokens and its Scope alone, which the prefix index requires.
    bool only_text = false;

    // The key that binds the store's files to this model. It is empty if there is no store.
    std::string model_id;
};

// `has_other_inputs` says that the server can feed the model more than tokens, such as images.
ServerSetup setup_of(const common_params & params, const llama_context & context, bool has_other_inputs);

} // namespace ggml_paged
