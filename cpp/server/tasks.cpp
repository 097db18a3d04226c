#include "cpp/server/tasks.h"

#include "cpp/llama/fingerprint.h"

#include <server-task.h>

// Newer trees define server_prompt_cache here.
#if __has_include(<server-slot-sched.h>)
#include <server-slot-sched.h>
#endif

namespace ggml_paged {
namespace {

PendingTask::Kind kind_of(const server_task & task) {
    if (task.need_sampling() || task.need_logits() || task.need_embd()) {
        return PendingTask::Kind::inference;
    }
    switch (task.type) {
        case SERVER_TASK_TYPE_CANCEL: return PendingTask::Kind::cancel;
        case SERVER_TASK_TYPE_METRICS: return PendingTask::Kind::metrics;
        case SERVER_TASK_TYPE_SLOT_SAVE: return PendingTask::Kind::save_slot;
        case SERVER_TASK_TYPE_SLOT_RESTORE: return PendingTask::Kind::restore_slot;
        case SERVER_TASK_TYPE_SLOT_ERASE: return PendingTask::Kind::erase_slot;
        case SERVER_TASK_TYPE_NEXT_RESPONSE: return PendingTask::Kind::next_step;
        default: return PendingTask::Kind::other;
    }
}

void write_overrides(const PendingTask & task, task_params & params) {
    params.paged.arrival = task.options.arrival;
    params.cache_prompt = params.cache_prompt && task.allows_sharing;
    params.n_cache_reuse = task.allows_cache_reuse ? params.n_cache_reuse : 0;
}

} // namespace

AdapterFingerprints fingerprints_of(const Adapters & adapters) {
    AdapterFingerprints fingerprints;
    for (const common_adapter_lora_info & adapter : adapters) {
        fingerprints[adapter.ptr] = fingerprint_of(adapter.path);
    }
    return fingerprints;
}

bool is_activated_lora(const common_adapter_lora_info & adapter) {
    return llama_adapter_get_alora_n_invocation_tokens(adapter.ptr) > 0;
}

PendingTask task_of(const server_task & task) {
    PendingTask result;
    result.kind = kind_of(task);
    result.id = task.id;
    result.cancelled_id = task.id_target;
    if (result.is_slot_action()) {
        result.slot = task.slot_action.id_slot;
        result.file = task.slot_action.filepath;
    } else if (result.kind == PendingTask::Kind::inference) {
        result.slot = task.id_slot != -1 ? std::optional(task.id_slot) : std::nullopt;
        result.prompt_tokens = task.n_tokens();
        result.slots_needed = 1 + static_cast<int32_t>(task.child_tasks.size());
        result.is_first_prompt = task.index == 0;
        result.options = task.params.paged;
    }
    return result;
}

server_task take_original(const PendingTask & task) {
    server_task original = std::move(*task.original);
    if (task.kind == PendingTask::Kind::inference) {
        original.id_slot = task.slot.value_or(-1);
        write_overrides(task, original.params);
        for (server_task & child : original.child_tasks) {
            write_overrides(task, child.params);
        }
    }
    return original;
}

// An activated LoRA is left out of the scope, because llama-server itself tracks which tokens that adapter applies to.
Scope scope_of(const server_task & task, const Adapters & adapters, const AdapterFingerprints & fingerprints) {
    Scope scope{"", task.params.paged.salt, task.params.cache_prompt && !task.need_embd()};
    for (const common_adapter_lora_info & adapter : adapters) {
        if (adapter.scale != 0 && !is_activated_lora(adapter)) {
            scope.adapters += adapter_scope(fingerprints.at(adapter.ptr), adapter.scale);
        }
    }
    return scope;
}

SlotTask slot_task_of(const server_task & task, Scope scope, int32_t max_tokens) {
    SlotTask result{{}, std::move(scope), task.params.paged, task.id_parent};
    if (task.n_tokens() <= max_tokens) {
        for (int32_t i = 0; i < task.n_tokens(); ++i) {
            result.prompt.push_back(task.tokens[i]);
        }
    }
    return result;
}

std::vector<CachedPrompt> cached_prompts_in(const server_prompt_cache * cache, const server_task & task) {
    std::vector<CachedPrompt> entries;
    if (cache != nullptr) {
        for (const auto & entry : cache->states) {
            const auto common = static_cast<int32_t>(entry.prompt.tokens.get_common_prefix(task.tokens));
            entries.push_back({common, entry.prompt.n_tokens()});
        }
    }
    return entries;
}

} // namespace ggml_paged
