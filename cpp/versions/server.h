// What differs between versions of llama-server.
#pragma once

#include "cpp/versions/choice.h"

#include <server-task.h>
#include <speculative.h>

// Newer trees define server_prompt here.
#if __has_include(<server-slot-sched.h>)
#include <server-slot-sched.h>
#endif

namespace ggml_paged::by_version {

inline const common_prompt_checkpoint & checkpoint(const common_prompt_checkpoint & held) {
    return held; // NOLINT(bugprone-return-const-ref-from-parameter): the server owns it
}

inline const common_prompt_checkpoint & checkpoint(const std::shared_ptr<const common_prompt_checkpoint> & held) {
    return *held;
}

inline llama_context * context(llama_context * held) {
    return held;
}

inline llama_context * context(const llama_context_ptr & held) {
    return held.get();
}

// Returns the first token whose output a decision reads, or INT32_MAX.
template <typename Task>
auto first_decision_output(const Task & task, Preferred) -> decltype(task.decision.pos_first()) {
    return task.decision.pos_first() >= 0 ? task.decision.pos_first() : INT32_MAX;
}

template <typename Task>
int32_t first_decision_output(const Task &, Fallback) {
    return INT32_MAX;
}

// Returns the length of the prefix that a decision's other questions copy from this task, or INT32_MAX.
template <typename Task>
auto shared_tokens(const Task & task, Preferred) -> decltype(task.n_tokens_shared) {
    return task.n_tokens_shared > 0 ? task.n_tokens_shared : INT32_MAX;
}

template <typename Task>
int32_t shared_tokens(const Task &, Fallback) {
    return INT32_MAX;
}

template <typename Slot>
auto drop_incomplete_utf8(Slot & slot) -> decltype(slot.generated.truncate(0)) {
    slot.generated.truncate(validate_utf8(slot.generated.text));
}

template <typename Slot>
auto drop_incomplete_utf8(Slot & slot) -> decltype(slot.generated_text.resize(0)) {
    slot.generated_text.resize(validate_utf8(slot.generated_text));
}

// Returns the field from which the slot's `timings` get our report.
template <typename Slot>
auto cache_report_of(Slot & slot, Preferred) -> decltype((slot.stats.paged)) {
    return slot.stats.paged;
}

template <typename Slot>
auto & cache_report_of(Slot & slot, Fallback) {
    return slot.paged_cache;
}

template <typename Starts, typename Params>
auto message_starts_in(const Params & params, Preferred) -> decltype(params.message_spans.spans, Starts()) {
    Starts starts;
    for (const auto & span : params.message_spans.spans) {
        using Role = decltype(span.role);
        starts.all.push_back(static_cast<int32_t>(span.pos));
        if (span.role == Role::COMMON_CHAT_ROLE_USER || span.role == Role::COMMON_CHAT_ROLE_ASSISTANT) {
            (span.role == Role::COMMON_CHAT_ROLE_USER ? starts.users : starts.answers).push_back(starts.all.back());
        }
    }
    return starts;
}

template <typename Starts, typename Params>
Starts message_starts_in(const Params &, Fallback) {
    return {};
}

template <typename Tokens>
auto push_input(Tokens & tokens, const mtmd_input_chunk * chunk, Preferred)
    -> decltype(tokens.push_back_placeholder(chunk)) {
    tokens.push_back_placeholder(chunk); // This leaves out the pixels.
}

template <typename Tokens>
void push_input(Tokens & tokens, const mtmd_input_chunk * chunk, Fallback) {
    tokens.push_back(chunk);
}

template <typename Drafter>
auto max_drafts(const Drafter * drafter, const common_params &, Preferred)
    -> decltype(common_speculative_n_max(drafter)) {
    return common_speculative_n_max(drafter);
}

// If the parameters name no drafter, the drafter is ours, which has its own limit.
inline int32_t max_drafts(const common_speculative *, const common_params & params, Fallback) {
    return params.speculative.types == common_params_speculative().types
               ? INT32_MAX
               : common_speculative_n_max(&params.speculative);
}

template <typename Metrics>
auto computed_tokens(const Metrics & metrics) -> decltype(metrics.prompt.count) {
    return metrics.prompt.count;
}

template <typename Metrics>
auto computed_tokens(const Metrics & metrics) -> decltype(metrics.n_prompt_tokens_processed_total) {
    return metrics.n_prompt_tokens_processed_total;
}

template <typename Slot>
auto has_budget(Slot & slot, const common_params &) -> decltype(slot.has_budget()) {
    return slot.has_budget();
}

template <typename Slot>
auto has_budget(Slot & slot, const common_params & params) -> decltype(slot.has_budget(params)) {
    return slot.has_budget(params);
}

// Adds a token that has no logits, and that the server does not count as part of a prompt.
template <typename Batch>
auto add_token(Batch & batch, int32_t slot, llama_token token, llama_pos position)
    -> decltype(batch.add(slot, token, position, false, false)) {
    return batch.add(slot, token, position, false, false);
}

template <typename Batch>
auto add_token(Batch & batch, int32_t slot, llama_token token, llama_pos position)
    -> decltype(batch.add(slot, token, position, false)) {
    return batch.add(slot, token, position, false);
}

// Drops the prompt's tokens and checkpoints, and leaves the KV cache alone.
template <typename Prompt>
auto forget(Prompt & prompt, Preferred) -> decltype(prompt.clear()) {
    prompt.clear();
}

template <typename Prompt>
void forget(Prompt & prompt, Fallback) {
    prompt.tokens.clear();
    prompt.checkpoints.clear();
}

// The server makes this a friend, so it may name the server's private members.
struct ServerAccess {
    template <typename Impl>
    static auto window_of_reuse(Impl & impl, Preferred) -> decltype((impl.n_swa_reuse)) {
        return impl.n_swa_reuse;
    }

    template <typename Impl>
    static int32_t & window_of_reuse(Impl & impl, Fallback) {
        return impl.n_swa;
    }

    template <typename Impl>
    static auto run(Impl & impl, server_task && task) -> decltype(impl.process_single_task(std::move(task), false)) {
        return impl.process_single_task(std::move(task), false);
    }

    template <typename Impl>
    static auto run(Impl & impl, server_task && task) -> decltype(impl.process_single_task(std::move(task))) {
        return impl.process_single_task(std::move(task));
    }
};

} // namespace ggml_paged::by_version
