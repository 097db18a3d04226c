#include "cpp/server/tasks.h"

#include "cpp/common/sha256.h"
#include "cpp/llama/adapters/sequence_adapters.h"
#include "cpp/llama/fingerprint.h"
#include "cpp/scheduler/request.h"
#include "cpp/versions/server.h"

#include <server-queue.h>
#include <server-task.h>

namespace ggml_paged {
namespace {

// An older server reports no probabilities for the tokens of a step with drafts. cmake/hooks.cmake finds out.
#ifdef GGML_PAGED_DRAFTS_HAVE_PROBABILITIES
constexpr bool drafts_have_probabilities = true;
#else
constexpr bool drafts_have_probabilities = false;
#endif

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
    params.paged.received = task.options.received;
    params.cache_prompt = params.cache_prompt && task.allows_sharing;
    params.n_cache_reuse = task.allows_cache_reuse ? params.n_cache_reuse : 0;
}

// The server's id for an input is a hash of its file, to which a video's frame adds "+" and its number. An input
// without an id matches no other. Stores whose keys lack --video-fps also lack " frame" here, and so give no hit.
ggml_paged_input input_of(const mtmd_input_chunk * chunk, int32_t position) {
    const std::string id = mtmd_input_chunk_get_id(chunk);
    const Digest digest =
        sha256((id.empty() ? private_scope() : id) + (id.find('+') != std::string::npos ? " frame " : " ") +
               std::to_string(mtmd_input_chunk_get_n_tokens(chunk)));
    ggml_paged_input input{position, {}};
    std::copy(digest.begin(), digest.end(), input.digest);
    return input;
}

} // namespace

AdapterFingerprints fingerprints_of(const Adapters & adapters, const llama_context & context) {
    AdapterFingerprints fingerprints;
    for (const common_adapter_lora_info & adapter : adapters) {
        fingerprints[adapter.ptr] = fingerprint_of_adapter(fingerprint_of(adapter.path), *adapter.ptr, context);
    }
    return fingerprints;
}

bool try_apply_to_sequence(const Adapters & adapters, llama_context & context, int32_t sequence) {
    std::vector<ScaledAdapter> active;
    for (const common_adapter_lora_info & adapter : adapters) {
        if (adapter.scale != 0) {
            active.push_back({adapter.ptr, adapter.scale});
        }
    }
    return try_set_sequence_adapters(context, sequence, std::move(active));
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
        result.is_divisible = task.need_sampling();
        result.is_first_prompt = task.index == 0;
        result.min_shifted_run = task.tokens.has_mtmd ? 0 : std::max(task.params.n_cache_reuse, 0);
        result.prompt = result.min_shifted_run > 0 ? prefix_of(task.tokens) : Prefix();
    }
    result.options = task.params.paged;
    return result;
}

// Each child is a whole copy of its parent, with an id and a seed of its own, so any child can become a parent.
PendingTask divide_task(PendingTask & task, int32_t answers) {
    std::vector<server_task> & children = task.original->child_tasks;
    const auto parent = children.begin() + answers - 1;
    PendingTask rest = task;
    rest.original = std::make_shared<server_task>(std::move(*parent));
    rest.id = rest.original->id;
    rest.original->id_parent = -1;
    for (auto child = parent + 1; child != children.end(); ++child) {
        child->id_parent = rest.id;
        rest.original->child_tasks.push_back(std::move(*child));
    }
    children.erase(parent, children.end());
    rest.slot = std::nullopt;
    rest.slots_needed -= answers;
    task.slots_needed = answers;
    return rest;
}

std::function<void()> waker_of(server_queue & queue) {
    return [&queue] {
        server_task task(SERVER_TASK_TYPE_NEXT_RESPONSE);
        task.id = queue.get_new_id();
        queue.post(std::move(task));
    };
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

// An activated LoRA is left out of the scope, because it does not apply to the tokens that may be reused. Beside an
// ordinary adapter, though, llama-server applies it to every token.
std::string scope_of(const Adapters & adapters, const AdapterFingerprints & fingerprints) {
    std::string scope;
    for (const common_adapter_lora_info & adapter : adapters) {
        if (adapter.scale != 0 && !lora_all_alora(adapters)) {
            scope += adapter_scope(fingerprints.at(adapter.ptr), adapter.scale);
        }
    }
    return scope;
}

Scope scope_of(const server_task & task, const Adapters & adapters, const AdapterFingerprints & fingerprints) {
    return {scope_of(adapters, fingerprints), task.params.paged.salt, task.params.cache_prompt && !task.need_embd()};
}

Prefix prefix_of(const server_tokens & tokens) {
    Prefix prefix;
    prefix.tokens.reserve(tokens.size());
    while (prefix.tokens.size() < tokens.size()) {
        const int32_t position = prefix.length();
        if (tokens[position] != LLAMA_TOKEN_NULL) {
            prefix.tokens.push_back(tokens[position]);
            continue;
        }
        const mtmd_input_chunk * chunk = tokens.find_chunk(position).get();
        prefix.tokens.resize(position + mtmd_input_chunk_get_n_tokens(chunk), LLAMA_TOKEN_NULL);
        prefix.inputs.push_back(input_of(chunk, position));
        prefix.positions_after_inputs.push_back(prefix.position_after(position) + mtmd_input_chunk_get_n_pos(chunk));
        prefix.input_ends.push_back(prefix.length());
    }
    return prefix;
}

void hold_first(server_prompt & prompt_held, const server_task * task, int32_t count) {
    if (count == 0) {
        by_version::forget(prompt_held, by_version::best);
        return;
    }
    server_tokens & held = prompt_held.tokens;
    const server_tokens & prompt = task->tokens;
    const int64_t kept = std::min<int64_t>(count, static_cast<int64_t>(held.get_common_prefix(prompt)));
    prompt_held.checkpoints.remove_if([&](const auto & one) { return by_version::checkpoint(one).n_tokens > kept; });
    held.keep_first(kept);
    while (held.size() < static_cast<size_t>(count)) {
        if (prompt[held.size()] == LLAMA_TOKEN_NULL) {
            by_version::push_input(held, prompt.find_chunk(held.size()).get(), by_version::best);
        } else {
            held.push_back(prompt[held.size()]);
        }
    }
}

std::vector<PromptCheckpoint> checkpoints_of(const server_prompt & prompt) {
    std::vector<PromptCheckpoint> all;
    for (const auto & stored : prompt.checkpoints) {
        const common_prompt_checkpoint & held = by_version::checkpoint(stored);
        all.push_back({held.pos_min,
                       held.n_tokens,
                       {{{held.data_tgt.data(), held.data_tgt.size()}, {held.data_dft.data(), held.data_dft.size()}}}});
    }
    return all;
}

// This must agree with the server's own pre_decode. It refuses a prompt that is too long, and applies an aLoRA from the
// token before its invocation.
SlotTask slot_task_of(const server_task & task, Scope scope, const SlotFacts & slot) {
    const bool fits = task.n_tokens() <= slot.context_size - (slot.can_split ? 1 : 0);
    SlotTask result{fits ? prefix_of(task.tokens) : Prefix(), std::move(scope), task.params.paged, task.id_parent};
    result.message_starts = by_version::message_starts_in<MessageStarts>(task.params, by_version::best);
    result.reuses_kv = task.params.cache_prompt;
    result.activates_adapter = slot.adapter_start >= 0;
    result.max_reuse = std::min({result.activates_adapter ? std::max(0, slot.adapter_start - 1) : INT32_MAX,
                                 by_version::first_decision_output(task, by_version::best),
                                 by_version::shared_tokens(task, by_version::best)});
    result.min_shifted_run = task.tokens.has_mtmd || result.activates_adapter ? 0 : task.params.n_cache_reuse;
    const int32_t asked_to_keep = task.params.n_keep < 0 ? task.n_tokens() : task.params.n_keep;
    result.kept_tokens = std::min(slot.context_size - 4, asked_to_keep + (slot.adds_bos ? 1 : 0));
    result.dropped_tokens = task.params.n_discard;
    result.can_split = task.need_sampling();
    const common_params_sampling & sampling = task.params.sampling;
    const bool loses_probabilities =
        sampling.n_probs > 0 && (task.params.post_sampling_probs || !drafts_have_probabilities);
    result.takes_drafts = (task.type == SERVER_TASK_TYPE_COMPLETION || task.type == SERVER_TASK_TYPE_INFILL) &&
                          !loses_probabilities && !sampling.backend_sampling;
    if (!sampling.grammar_lazy) {
        result.grammar = {common_grammar_value(sampling.grammar),
                          common_grammar_needs_prefill(sampling.grammar) ? sampling.generation_prompt : ""};
    }
    return result;
}

} // namespace ggml_paged
