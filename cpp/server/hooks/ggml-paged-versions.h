// Overloads for what differs between versions of llama-server. The compiler picks the one that fits the tree.
#pragma once

namespace ggml_paged::hooks::by_version {

inline Slots::Checkpoint checkpoint(const common_prompt_checkpoint & held) {
    return {held.pos_min,
            held.pos_max,
            held.n_tokens,
            {{{held.data_tgt.data(), held.data_tgt.size()}, {held.data_dft.data(), held.data_dft.size()}}}};
}

inline Slots::Checkpoint checkpoint(const std::shared_ptr<const common_prompt_checkpoint> & held) {
    return checkpoint(*held);
}

template <typename Slot>
auto load(Slot & slot, server_prompt_cache & cache) -> decltype(slot.prompt_load(cache, slot.task->tokens)) {
    return slot.prompt_load(cache, slot.task->tokens);
}

template <typename Slot>
auto load(Slot & slot, server_prompt_cache & cache) -> decltype(slot.prompt_load(cache, slot.task->tokens, slot.lora)) {
    const bool loaded = slot.prompt_load(cache, slot.task->tokens, slot.lora);
    slot.prompt.lora = slot.lora;
    return loaded;
}

// Call this with 0. The overload for `int` wins in a tree that has decision models.
template <typename Impl>
auto has_decision_model(const Impl & impl, int) -> decltype(impl.decision.type, true) {
    return impl.decision.type != decltype(impl.decision.type)();
}

template <typename Impl>
bool has_decision_model(const Impl &, long) {
    return false;
}

template <typename Slot>
auto drop_incomplete_utf8(Slot & slot) -> decltype(slot.generated.truncate(0)) {
    slot.generated.truncate(validate_utf8(slot.generated.text));
}

template <typename Slot>
auto drop_incomplete_utf8(Slot & slot) -> decltype(slot.generated_text.resize(0)) {
    slot.generated_text.resize(validate_utf8(slot.generated_text));
}

} // namespace ggml_paged::hooks::by_version
