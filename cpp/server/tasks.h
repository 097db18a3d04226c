// llama-server's tasks as the policy sees them, and the translation from the server's own type.
#pragma once

#include "cpp/server/options.h"

#include <map>
#include <memory>
#include <optional>
#include <vector>

struct common_adapter_lora_info;
struct llama_adapter_lora;
struct server_prompt_cache;
struct server_task;

namespace ggml_paged {

// Requests reuse each other's KV only if their scopes are equal.
struct Scope {
    std::string adapters;
    std::string salt;
    bool shares = true; // False for a private request, such as one with `cache_prompt: false`.

    bool operator==(const Scope & other) const {
        return adapters == other.adapters && salt == other.salt && shares == other.shares;
    }
};

// A task that has no slot yet.
struct PendingTask {
    enum class Kind : uint8_t { inference, cancel, metrics, save_slot, restore_slot, erase_slot, next_step, other };

    Kind kind = Kind::other;
    int id = -1;
    std::optional<int32_t> slot; // The client has asked for this slot.

    // These describe an inference task.
    int32_t prompt_tokens = 0;
    int32_t slots_needed = 1;    // A request for `n` answers takes a slot for each.
    bool is_first_prompt = true; // A request with a list of prompts makes a task of each.
    RequestOptions options;

    // The dispatcher clears these to override the request's `cache_prompt` and `n_cache_reuse`.
    bool allows_sharing = true;
    bool allows_cache_reuse = true;

    int cancelled_id = -1; // A cancel task ends the task with this id.
    std::string file;      // A restore task reads this file.

    // The server's own task, while the dispatcher holds it back. The policy never looks inside.
    std::shared_ptr<server_task> original;

    bool is_slot_action() const {
        return kind == Kind::save_slot || kind == Kind::restore_slot || kind == Kind::erase_slot;
    }
};

// A task that has a slot.
struct SlotTask {
    // The prompt is empty for a task that is not ours to schedule: the server is about to refuse it, or the task calls
    // llama_decode by itself.
    std::vector<int32_t> prompt;
    Scope scope;
    RequestOptions options;
    int parent = -1; // With n > 1, this is the id of the task whose prompt is copied.
};

// An entry of the server's own prompt cache (--cache-ram), compared with a task's prompt.
struct CachedPrompt {
    int32_t common_tokens = 0;
    int32_t tokens = 0;
};

// The rest of this file is compiled into llama-server, where its types are known.

using Adapters = std::vector<common_adapter_lora_info>;
using AdapterFingerprints = std::map<const llama_adapter_lora *, std::string>;

AdapterFingerprints fingerprints_of(const Adapters & adapters);

// An activated LoRA (aLoRA) applies only from its invocation tokens on.
bool is_activated_lora(const common_adapter_lora_info & adapter);

// The result has no `original` yet.
PendingTask task_of(const server_task & task);

// Returns the server's own task, with the dispatcher's slot, arrival and overrides written into it and its children.
server_task take_original(const PendingTask & task);

// `adapters` have the scales that apply to the task.
Scope scope_of(const server_task & task, const Adapters & adapters, const AdapterFingerprints & fingerprints);

// The server refuses a prompt of more than `max_tokens`.
SlotTask slot_task_of(const server_task & task, Scope scope, int32_t max_tokens);

// `cache` is null if the server has none.
std::vector<CachedPrompt> cached_prompts_in(const server_prompt_cache * cache, const server_task & task);

} // namespace ggml_paged
