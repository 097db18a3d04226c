// Implements Slots for llama-server. The server's types are private to server-context.cpp, so this is compiled there.
#pragma once

#include "cpp/server/slots.h"
#include "cpp/versions/server.h"

namespace ggml_paged::hooks {

template <typename Impl>
class ServerSlots final : public Slots {
public:
    // The policy takes over the server's prompt cache, which knows neither salts nor how full the pool is.
    explicit ServerSlots(Impl & impl)
        : impl_(impl), prompt_cache_(std::move(impl.prompt_cache)),
          fingerprints_(fingerprints_of(impl.params_base.lora_adapters, *impl.ctx_tgt)),
          drafters_(impl.spec ? drafters_of(*impl.spec) : nullptr) {
        impl.params_base.cache_idle_slots = false;
    }

    int32_t count() const override { return static_cast<int32_t>(impl_.slots.size()); }
    int32_t context_size(int32_t id) const override { return at(id).n_ctx; }
    bool can_split(int32_t id) const override { return at(id).task->need_sampling(); }
    bool can_batch_together(int32_t id, int32_t other) const override { return at(id).can_batch_with(at(other)); }
    int32_t position_after(int32_t id, int32_t tokens) const override { return at(id).prompt.tokens.pos_next(tokens); }
    Prefix held(int32_t id) const override { return prefix_of(at(id).prompt.tokens); }
    std::string drafter_state(int32_t id) const override { return state_of(impl_.spec.get(), id); }
    Drafters * drafters() const override { return drafters_.get(); }
    PendingTask divide(PendingTask & task, int32_t answers) override { return divide_task(task, answers); }
    Scope scope(const PendingTask & task) const override { return scope(*task.original); }
    void run(const PendingTask & task) override { by_version::ServerAccess::run(impl_, take_original(task)); }
    std::function<void()> waker() override { return waker_of(impl_.queue_tasks); }
    void set_budget(int32_t id, const SlotBudget & budget) override { at(id).paged = budget; }
    void clear(int32_t id) override { by_version::forget(at(id).prompt, by_version::best); }
    void fail_all(const std::string & message) override { impl_.abort_all_slots(message); }
    ServerStats & persistent_stats() override { return impl_.metrics.paged; }
    PublishedPrefixes & persistent_prefixes() override { return prefixes_; }

    std::vector<llama_context *> contexts() const override {
        llama_context * draft = by_version::context(impl_.ctx_dft);
        return draft != nullptr ? std::vector{impl_.ctx_tgt, draft} : std::vector{impl_.ctx_tgt};
    }

    void take_over_reuse(bool keeps_checkpoints) override {
        by_version::ServerAccess::window_of_reuse(impl_, by_version::best) = 0;
        impl_.params_base.n_ctx_checkpoints = keeps_checkpoints ? impl_.params_base.n_ctx_checkpoints : 0;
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
                decodes ? 1 + static_cast<int32_t>(slot.spec_draft.size()) : 0,
                decodes && slot.prompt.n_tokens() + 1 >= slot.n_ctx,
                slot.t_last_used};
    }

    SlotTask task(int32_t id) const override {
        return slot_task_of(*at(id).task, scope(*at(id).task), at(id).n_ctx - (at(id).can_split() ? 1 : 0),
                            at(id).alora_invocation_start);
    }

    // This must agree with the server's own choice, which it makes in pre_decode.
    ContextShift context_shift(int32_t id) const override {
        const server_task & task = *at(id).task;
        const int32_t asked = task.params.n_keep < 0 ? task.n_tokens() : task.params.n_keep;
        const int32_t kept = std::min(at(id).n_ctx - 4, asked + (impl_.add_bos_token ? 1 : 0));
        const int32_t rest = at(id).prompt.n_tokens() - kept;
        return {kept,
                std::clamp(task.params.n_discard != 0 ? task.params.n_discard : rest / 2, 0, std::max(0, rest - 1))};
    }

    std::string adapters(int32_t id) const override {
        return scope_of(at(id).lora.empty() ? impl_.params_base.lora_adapters : at(id).lora, fingerprints_);
    }

    int32_t token(int32_t id, int32_t index) const override {
        return index < at(id).prompt.n_tokens() ? at(id).prompt.tokens[index] : at(id).sampled;
    }

    int32_t reusable_prefix(int32_t id) const override {
        const auto common = static_cast<int32_t>(at(id).prompt.tokens.get_common_prefix(at(id).task->tokens));
        return at(id).alora_invocation_start > 0 ? std::min(common, at(id).alora_invocation_start - 1) : common;
    }

    void set_drafter_state(int32_t id, const std::string & bytes) override {
        common_speculative_set_state(impl_.spec.get(), id, {bytes.begin(), bytes.end()});
    }

    int32_t max_drafts(int32_t id) const override {
        if (!at(id).can_speculate() || at(id).state != SLOT_STATE_GENERATING) {
            return 0;
        }
        const int32_t most = by_version::max_drafts(impl_.spec.get(), impl_.params_base, by_version::best);
        return std::max(0, std::min(at(id).get_n_draft_max(), most));
    }

    void add_to_batch(int32_t id, int32_t first, int32_t count) override {
        impl_.batch.slot_batched = &at(id);
        for (int32_t i = first; i < first + count; ++i) {
            by_version::add_token(impl_.batch, id, token(id, i), i);
        }
    }

    void set_kv_tokens(int32_t id, int32_t count) override {
        const int32_t kept = std::min(count, reusable_prefix(id));
        drop_checkpoints(id, [&](const Checkpoint & checkpoint) { return checkpoint.tokens > kept; });
        set_held_tokens(at(id).prompt.tokens, at(id).task->tokens, count);
    }

    void fail(int32_t id, const std::string & message) override {
        if (at(id).is_processing()) {
            impl_.send_error(at(id), message);
            at(id).release();
        }
    }

    std::vector<Checkpoint> checkpoints(int32_t id) const override {
        std::vector<Checkpoint> all;
        for (const auto & held : at(id).prompt.checkpoints) {
            all.push_back(checkpoint_of(held));
        }
        return all;
    }

    void drop_checkpoints(int32_t id, const std::function<bool(const Checkpoint &)> & should_drop) override {
        at(id).prompt.checkpoints.remove_if([&](const auto & held) { return should_drop(checkpoint_of(held)); });
    }

    std::vector<CachedPrompt> cached_prompts(int32_t id) const override {
        return cached_prompts_in(prompt_cache_.get(), *at(id).task);
    }

    void save_to_prompt_cache(int32_t id) override {
        if (prompt_cache_ && at(id).prompt_save(*prompt_cache_)) {
            prompt_cache_->update();
        }
    }

    void load_from_prompt_cache(int32_t id) override {
        by_version::clear_with_kv(at(id));
        if (!by_version::load(at(id), *prompt_cache_)) {
            by_version::clear_with_kv(at(id));
        }
    }

    PromptCounts prompt_counts() const override {
        return {static_cast<int64_t>(by_version::computed_tokens(impl_.metrics)),
                static_cast<int64_t>(impl_.metrics.n_prompt_cached)};
    }

private:
    server_slot & at(int32_t id) const { return impl_.slots[id]; }

    template <typename Held>
    static Checkpoint checkpoint_of(const Held & stored) {
        const common_prompt_checkpoint & held = by_version::checkpoint(stored);
        return {held.pos_min,
                held.pos_max,
                held.n_tokens,
                {{{held.data_tgt.data(), held.data_tgt.size()}, {held.data_dft.data(), held.data_dft.size()}}}};
    }

    Scope scope(const server_task & task) const {
        const auto & scales = task.params.lora;
        return scope_of(task, scales.empty() ? impl_.params_base.lora_adapters : impl_.construct_lora_list(scales),
                        fingerprints_);
    }

    static inline PublishedPrefixes prefixes_;
    Impl & impl_;
    std::unique_ptr<server_prompt_cache> prompt_cache_;
    AdapterFingerprints fingerprints_;
    std::unique_ptr<Drafters> drafters_;
};

} // namespace ggml_paged::hooks
