// Implements Slots for llama-server. The server's types are private to server-context.cpp, so this is compiled there.
#pragma once

#include "cpp/server/setup.h"
#include "cpp/server/slots.h"
#include "cpp/versions/server.h"

namespace ggml_paged::hooks {

template <typename Impl>
class ServerSlots final : public Slots {
public:
    // The index takes the place of the server's prompt cache, and snapshots that of its checkpoints. A slot's file
    // carries checkpoints, so the server still takes them if slots can be saved, but it never loads one by itself.
    explicit ServerSlots(Impl & impl)
        : impl_(impl), fingerprints_(fingerprints_of(impl.params_base.lora_adapters, *impl.ctx_tgt)),
          drafters_(impl.spec ? drafters_of(*impl.spec) : nullptr) {
        impl.prompt_cache.reset();
        impl.params_base.cache_idle_slots = false;
        by_version::ServerAccess::window_of_reuse(impl, by_version::best) = 0;
        if (impl.params_base.slot_save_path.empty()) {
            impl.params_base.n_ctx_checkpoints = 0;
        }
    }

    ServerSetup setup() const {
        static std::vector<SlotOwner> owners;
        llama_context * draft = by_version::context(impl_.ctx_dft);
        const auto contexts = draft != nullptr ? std::vector{impl_.ctx_tgt, draft} : std::vector{impl_.ctx_tgt};
        ServerSetup setup = setup_of(impl_.params_base, contexts, drafters_.get(), impl_.mctx != nullptr);
        setup.slots = static_cast<int32_t>(impl_.slots.size());
        setup.slot_tokens = at(0).n_ctx;
        setup.wake = waker_of(impl_.queue_tasks);
        setup.stats = &impl_.metrics.paged;
        setup.owners = &owners;
        return setup;
    }

    bool can_batch_together(int32_t id, int32_t other) const override { return at(id).can_batch_with(at(other)); }
    Prefix held(int32_t id) const override { return prefix_of(at(id).prompt.tokens); }
    PendingTask divide(PendingTask & task, int32_t answers) override { return divide_task(task, answers); }
    void run(const PendingTask & task) override { by_version::ServerAccess::run(impl_, take_original(task)); }
    void set_budget(int32_t id, const SlotBudget & budget) override { at(id).paged = budget; }

    // The server takes a restored slot to have the adapters of the slot's last task, or else its own.
    Scope scope(const PendingTask & task) const override {
        if (!task.is_slot_action()) {
            return scope(*task.original);
        }
        const Adapters & last = at(task.slot.value_or(0)).lora;
        return {scope_of(last.empty() ? impl_.params_base.lora_adapters : last, fingerprints_), task.options.salt};
    }

    void apply_adapters(int32_t id) override {
        at(id).paged_adapters = try_apply_to_sequence(at(id).lora, *impl_.ctx_tgt, id);
    }

    int32_t common_prefix(int32_t id, const PendingTask & task) const override {
        return static_cast<int32_t>(at(id).prompt.tokens.get_common_prefix(task.original->tokens));
    }

    void refuse(int task, const std::string & message, bool is_temporary) override {
        impl_.send_error(task, message, is_temporary ? ERROR_TYPE_UNAVAILABLE : ERROR_TYPE_SERVER);
    }

    Status status(int32_t id) const override {
        const server_slot & slot = at(id);
        const bool decodes = slot.state == SLOT_STATE_GENERATING;
        return {slot.state == SLOT_STATE_IDLE         ? Phase::idle
                : slot.state == SLOT_STATE_WAIT_OTHER ? Phase::awaits_parent
                : slot.state == SLOT_STATE_STARTED    ? Phase::started
                : decodes                             ? Phase::decode
                                                      : Phase::prefill,
                slot.is_processing() ? slot.task->id : -1,
                slot.prompt.n_tokens(),
                slot.prompt.tokens.pos_next(),
                decodes ? 1 + static_cast<int32_t>(slot.spec_draft.size()) : 0,
                decodes && slot.prompt.n_tokens() + 1 >= slot.n_ctx,
                slot.t_last_used};
    }

    SlotTask task(int32_t id) const override {
        const server_slot & slot = at(id);
        return slot_task_of(*slot.task, scope(*slot.task),
                            {slot.n_ctx, slot.can_split(), impl_.add_bos_token, slot.alora_invocation_start});
    }

    int32_t token(int32_t id, int32_t index) const override {
        return index < at(id).prompt.n_tokens() ? at(id).prompt.tokens[index] : at(id).sampled;
    }

    int32_t max_drafts(int32_t id) const override {
        if (!at(id).can_speculate() || at(id).state != SLOT_STATE_GENERATING) {
            return 0;
        }
        const int32_t most = by_version::max_drafts(at(id).spec, impl_.params_base, by_version::best);
        return std::max(0, std::min(at(id).get_n_draft_max(), most));
    }

    void add_to_batch(int32_t id, int32_t first, int32_t count) override {
        impl_.batch.slot_batched = &at(id);
        for (int32_t i = first; i < first + count; ++i) {
            by_version::add_token(impl_.batch, id, token(id, i), i);
        }
    }

    void set_kv_tokens(int32_t id, int32_t count) override { hold_first(at(id).prompt, at(id).task.get(), count); }

    void fail(int32_t id, const std::string & message) override {
        if (at(id).is_processing()) {
            impl_.send_error(at(id), message);
            at(id).release();
        }
    }

    std::vector<Checkpoint> checkpoints(int32_t id) const override { return checkpoints_of(at(id).prompt); }

    PromptCounts prompt_counts() const override {
        return {static_cast<int64_t>(by_version::computed_tokens(impl_.metrics)),
                static_cast<int64_t>(impl_.metrics.n_prompt_cached)};
    }

private:
    server_slot & at(int32_t id) const { return impl_.slots[id]; }

    Scope scope(const server_task & task) const {
        const auto & scales = task.params.lora;
        return scope_of(task, scales.empty() ? impl_.params_base.lora_adapters : impl_.construct_lora_list(scales),
                        fingerprints_);
    }

    Impl & impl_;
    AdapterFingerprints fingerprints_;
    std::unique_ptr<Drafters> drafters_;
};

} // namespace ggml_paged::hooks
