// llama-server's tasks as the policy sees them, and the translation from the server's own type.
#pragma once

#include "cpp/cache/prefix/prefix.h"
#include "cpp/llama/grammar_lookahead.h"
#include "cpp/scheduler/snapshot_plan.h"
#include "cpp/server/options.h"

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

struct common_adapter_lora_info;
struct common_speculative;
struct llama_adapter_lora;
struct llama_context;
struct server_prompt;
struct server_queue;
struct server_task;
struct server_tokens;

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
    bool is_divisible = false;   // Its answers may also be started apart.
    bool is_first_prompt = true; // A request with a list of prompts makes a task of each.
    int request = -1;            // The dispatcher sets this to the id of the request's first task.
    RequestOptions options;      // A restore task has these too.

    // This is the task's --cache-reuse, or 0 where the server ignores that. The prompt is empty if it is 0.
    int32_t min_shifted_run = 0;
    Prefix prompt;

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
    // llama_decode by itself. The prompt has no scope yet.
    Prefix prompt;
    Scope scope;
    RequestOptions options;
    int parent = -1; // With n > 1, this is the id of the task whose prompt is copied.

    MessageStarts message_starts = {};

    bool reuses_kv = true; // This is the request's `cache_prompt`.

    // An activated LoRA (aLoRA) applies only from some token on, so the KV from there on does not follow from the
    // tokens and the scope.
    bool activates_adapter = false;

    // The task may reuse no KV that an aLoRA changes, none whose outputs a decision reads, and none past the prefix
    // that a decision's questions share.
    int32_t max_reuse = INT32_MAX;

    // This is the task's --cache-reuse, or 0 where the server ignores that.
    int32_t min_shifted_run = 0;

    // A context shift keeps the first `kept_tokens`, and drops the next `dropped_tokens`, or half of the rest if that
    // is 0.
    int32_t kept_tokens = 0;
    int32_t dropped_tokens = 0;

    // True if the prompt may be prefilled in chunks of any size.
    bool can_split = true;

    // False if drafts would cost the task its probabilities, or if it samples on a back end.
    bool takes_drafts = false;
    AnswerGrammar grammar = {};
};

// A copy of a slot's sliding-window or recurrent state, which the server took after `tokens` of the prompt.
struct PromptCheckpoint {
    int32_t min_position;
    int64_t tokens;
    std::array<std::pair<const uint8_t *, size_t>, 2> states; // [context] These are the bytes, and their number.
};

// The rest of this file is compiled into llama-server, where its types are known.

using Adapters = std::vector<common_adapter_lora_info>;
using AdapterFingerprints = std::map<const llama_adapter_lora *, std::string>;

AdapterFingerprints fingerprints_of(const Adapters & adapters, const llama_context & context);

// Returns false if the server must set the adapters for the whole context instead.
bool try_apply_to_sequence(const Adapters & adapters, llama_context & context, int32_t sequence);

// The result has no `original` yet.
PendingTask task_of(const server_task & task);

// Returns the server's own task, with the dispatcher's slot, arrival and overrides written into it and its children.
server_task take_original(const PendingTask & task);

// Implements Slots::divide.
PendingTask divide_task(PendingTask & task, int32_t answers);

// Returns a function that makes the server take a step, even if it is idle.
std::function<void()> waker_of(server_queue & queue);

// Returns Scope::adapters.
std::string scope_of(const Adapters & adapters, const AdapterFingerprints & fingerprints);

// `adapters` have the scales that apply to the task.
Scope scope_of(const server_task & task, const Adapters & adapters, const AdapterFingerprints & fingerprints);

// An image or a sound becomes an input, whose digest covers its content and its size in tokens.
Prefix prefix_of(const server_tokens & tokens);

// Implements Slots::set_kv_tokens. The first `count` tokens of the task's prompt must not end inside an image.
void hold_first(server_prompt & held, const server_task * task, int32_t count);

std::vector<PromptCheckpoint> checkpoints_of(const server_prompt & prompt);

// What a task's SlotTask depends on, besides the task itself.
struct SlotFacts {
    int32_t context_size;
    bool can_split;
    bool adds_bos;
    int32_t adapter_start; // The task invokes an aLoRA at this position, or this is -1.
};

SlotTask slot_task_of(const server_task & task, Scope scope, const SlotFacts & slot);

} // namespace ggml_paged
