// What the server's policy needs to know of llama-server, and that stays the same while the model is loaded.
#pragma once

#include "cpp/server/drafts/drafters.h"
#include "cpp/server/page/activity.h"

struct common_params;

namespace ggml_paged {

// Says whose KV a slot holds, or held last.
struct SlotOwner {
    Scope scope;
    Prefix published; // This is the last request's prefix as it was published. It is kept only if slots can be erased.
};

struct ServerSetup {
    ServerOptions options;
    int32_t cache_ram_mib = 0;    // --cache-ram
    float slot_similarity = 0;    // --slot-prompt-similarity
    bool saves_slots = false;     // --slot-save-path
    bool reports_metrics = false; // --metrics
    bool reports_slots = false;   // --slots
    bool exact = false;           // --kv-exact
    bool has_projector = false;   // --mmproj

    int32_t slots = 0;
    int32_t slot_tokens = 0;               // This is the size of each slot's context.
    std::vector<llama_context *> contexts; // The model's context comes first, and then any draft model's.
    Drafters * drafters = nullptr;         // This is null unless one of llama-server's own drafters is on.
    bool wants_default_drafts = false;     // No flag has chosen a drafter, or none.
    bool wants_sized_drafts = false;       // A draft model or MTP is the only drafter, and no flag fixes its lengths.

    // If this is set, it says why the index must keep whole sequences, and cannot keep blocks.
    const char * why_opaque = nullptr;

    // The key that binds the store's files to this model. It is empty if there is no store.
    std::string model_id;

    // Writes a line to the server's log, at its default level. A busy server logs its status at this interval.
    std::function<void(const std::string &)> log;
    double status_seconds = 10;

    // Makes an idle server take a step. Any thread may call it, even after the policy's objects are gone.
    std::function<void()> wake;

    // The server keeps these while it sleeps, when the model is unloaded and the policy's objects are destroyed.
    ServerStats * stats = nullptr;
    std::vector<SlotOwner> * owners = nullptr; // [slot]
    Activity * activity = nullptr;             // This is null unless the server reports metrics.
};

// Fills in all but the fields for the slots, `wake`, `stats` and `owners`.
ServerSetup setup_of(const common_params & params, const std::vector<llama_context *> & contexts, Drafters * drafters,
                     bool has_projector);

} // namespace ggml_paged
