// Our view of llama-server's slots. Their type is private to server-context.cpp, so this is compiled there.
#pragma once

#include "cpp/llama/fingerprint.h"
#include "cpp/llama/memory/resume.h"
#include "cpp/server/slot_scheduler.h"

#include <map>
#include <sstream>

namespace ggml_paged::hooks {

// Where trees differ.
namespace by_version {

inline const common_prompt_checkpoint & checkpoint(const common_prompt_checkpoint & held) {
    return held;
}

inline const common_prompt_checkpoint & checkpoint(const std::shared_ptr<const common_prompt_checkpoint> & held) {
    return *held;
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

template <typename Impl>
auto decides(const Impl & impl, int) -> decltype(impl.decision.type, true) {
    return impl.decision.type != decltype(impl.decision.type)();
}

template <typename Impl>
bool decides(const Impl &, long) {
    return false;
}

template <typename Slot>
auto drop_unfinished_character(Slot & slot) -> decltype(slot.generated.truncate(0)) {
    slot.generated.truncate(validate_utf8(slot.generated.text));
}

template <typename Slot>
auto drop_unfinished_character(Slot & slot) -> decltype(slot.generated_text.resize(0)) {
    slot.generated_text.resize(validate_utf8(slot.generated_text));
}

} // namespace by_version

// The flags that change what KV a token gets.
inline std::string kv_settings(const common_params & params) {
    std::ostringstream text;
    text << std::hexfloat << params.rope_freq_base << params.rope_freq_scale << params.yarn_ext_factor
         << params.yarn_attn_factor << params.yarn_beta_fast << params.yarn_beta_slow << ' ' << params.yarn_orig_ctx
         << ' ' << params.rope_scaling_type << ' ' << params.control_vector_layer_start << ' '
         << params.control_vector_layer_end;
    for (const auto & vector : params.control_vectors) {
        text << ' ' << fingerprint_of(vector.fname) << vector.strength;
    }
    for (const llama_model_kv_override & entry : params.kv_overrides) {
        text << ' ' << entry.key << '=';
        if (entry.key[0] != '\0') { // which ends the list
            entry.tag == LLAMA_KV_OVERRIDE_TYPE_STR    ? text << entry.val_str
            : entry.tag == LLAMA_KV_OVERRIDE_TYPE_BOOL ? text << entry.val_bool
                                                       : text << entry.val_i64;
        }
    }
    return text.str();
}

// With the defaults it is the engine's, so that the two can share a store.
inline std::string model_id(const common_params & params, const llama_context & context) {
    std::string kv = ggml_type_name(params.cache_type_k);
    kv += params.cache_type_v != params.cache_type_k ? std::string("/") + ggml_type_name(params.cache_type_v) : "";
    const std::string settings = kv_settings(params);
    const bool rounds_otherwise =
        params.no_extra_bufts && default_params().exact && has_weights_to_repack(*llama_get_model(&context));
    return model_id_of(params.model.path, kv, context) + (rounds_otherwise ? ", not repacked" : "") +
           (settings != kv_settings(common_params()) ? ", " + settings : "");
}

inline bool is_activated(const common_adapter_lora_info & adapter) {
    return llama_adapter_get_alora_n_invocation_tokens(adapter.ptr) > 0;
}

template <typename Impl>
class ServerSlots : public Slots {
public:
    // The prompt cache becomes ours to fill and to read, since it knows neither salts nor room.
    explicit ServerSlots(Impl & impl) : impl_(impl), stash_(std::move(impl.prompt_cache)) {
        impl.params_base.cache_idle_slots = false;
        for (const auto & adapter : impl.params_base.lora_adapters) {
            fingerprints_[adapter.ptr] = fingerprint_of(adapter.path);
        }
    }

    ServerSetup setup() const {
        const common_params & params = impl_.params_base;
        ServerSetup setup;
        setup.options = params.paged;
        setup.cache_ram_mib = params.cache_ram_mib;
        setup.saves_slots = !params.slot_save_path.empty();
        setup.only_text = impl_.mctx == nullptr && !params.embedding && params.n_cache_reuse == 0 &&
                          !by_version::decides(impl_, 0) &&
                          std::none_of(params.lora_adapters.begin(), params.lora_adapters.end(), is_activated);
        setup.model_id = params.paged.store.empty() ? "" : model_id(params, *impl_.ctx_tgt);
        setup.exact = default_params().exact;
        return setup;
    }

    // An activated adapter is left out: the server knows which tokens it has touched.
    Scope scope_of(const server_task & task) const {
        Scope scope{"", task.params.paged.salt, task.params.cache_prompt && !task.need_embd()};
        const auto & asked = task.params.lora;
        for (const auto & adapter :
             asked.empty() ? impl_.params_base.lora_adapters : impl_.construct_lora_list(asked)) {
            if (adapter.scale != 0 && !is_activated(adapter)) {
                scope.adapters += adapter_scope(fingerprints_.at(adapter.ptr), adapter.scale);
            }
        }
        return scope;
    }

    int32_t count() const override { return static_cast<int32_t>(impl_.slots.size()); }

    std::vector<llama_context *> contexts() const override {
        return impl_.ctx_dft != nullptr ? std::vector{impl_.ctx_tgt, impl_.ctx_dft} : std::vector{impl_.ctx_tgt};
    }

    Status status(int32_t id) const override {
        const server_slot & slot = at(id);
        const bool generates = slot.state == SLOT_STATE_GENERATING;
        const int32_t held = slot.prompt.n_tokens();
        return {slot.state == SLOT_STATE_IDLE         ? Phase::idle
                : slot.state == SLOT_STATE_WAIT_OTHER ? Phase::awaits_parent
                : slot.state == SLOT_STATE_STARTED    ? Phase::seated
                : generates                           ? Phase::generating
                                                      : Phase::prompt,
                slot.is_processing() ? slot.task->id : -1,
                held,
                generates ? 1 + static_cast<int32_t>(slot.spec_draft.size()) : 0,
                generates && held + 1 >= slot.n_ctx,
                slot.t_last_used};
    }

    Order order(int32_t id) const override {
        const server_task & task = *at(id).task;
        Order order{{}, scope_of(task), task.params.paged, task.id_parent};
        if (task.n_tokens() < at(id).n_ctx + (at(id).can_split() ? 0 : 1)) {
            for (int32_t i = 0; i < task.n_tokens(); ++i) {
                order.prompt.push_back(task.tokens[i]);
            }
        }
        return order;
    }

    int32_t token(int32_t id, int32_t index) const override {
        return index < at(id).prompt.n_tokens() ? at(id).prompt.tokens[index] : at(id).sampled;
    }

    int32_t most_drafts(int32_t id) const override {
        if (!at(id).can_speculate() || at(id).state != SLOT_STATE_GENERATING) {
            return 0;
        }
        return std::max(0, std::min(at(id).get_n_draft_max(), common_speculative_n_max(impl_.spec.get())));
    }

    bool can_split(int32_t id) const override { return at(id).task->need_sampling(); }
    bool batch_together(int32_t id, int32_t other) const override { return at(id).can_batch_with(at(other)); }
    void set_budget(int32_t id, const SlotBudget & turn) override { at(id).paged = turn; }

    void add_to_batch(int32_t id, int32_t first, int32_t count) override {
        impl_.batch.slot_batched = &at(id);
        for (int32_t i = first; i < first + count; ++i) {
            impl_.batch.add(id, token(id, i), i, false, false);
        }
    }

    void set_held(int32_t id, int32_t count) override {
        const llama_tokens & prompt = at(id).task->tokens.get_tokens();
        at(id).prompt.clear();
        at(id).prompt.tokens.insert({prompt.begin(), prompt.begin() + count});
    }

    void clear(int32_t id) override { at(id).prompt.clear(); }

    void fail(int32_t id, const std::string & message) override {
        if (at(id).is_processing()) {
            impl_.send_error(at(id), message);
            at(id).release();
        }
    }

    int32_t common_length(int32_t from, int32_t to) const override {
        const bool alike = !lora_all_alora(at(from).lora) && !lora_all_alora(at(to).lora);
        const int32_t common = from == to || alike ? at(from).prompt.tokens.get_common_prefix(at(to).task->tokens) : 0;
        return at(to).alora_invocation_start > 0 ? std::min(common, at(to).alora_invocation_start - 1) : common;
    }

    int32_t resumable_length(int32_t from, int32_t tokens) const override {
        const llama_pos first = llama_memory_seq_pos_min(llama_get_memory(impl_.ctx_tgt), from);
        if (can_resume(*impl_.model_tgt, first, at(from).prompt.tokens.pos_next(tokens))) {
            return tokens;
        }
        int64_t length = 0;
        for (const auto & held : at(from).prompt.checkpoints) {
            const common_prompt_checkpoint & checkpoint = by_version::checkpoint(held);
            length = is_sound(from, checkpoint, tokens) ? std::max(length, checkpoint.n_tokens) : length;
        }
        return static_cast<int32_t>(std::min<int64_t>(length, tokens));
    }

    void drop_unsound_checkpoints(int32_t id, int32_t tokens) override {
        at(id).prompt.checkpoints.remove_if(
            [&](const auto & held) { return !is_sound(id, by_version::checkpoint(held), tokens); });
    }

    void copy(int32_t from, int32_t to, int32_t tokens) override {
        at(to).mem.seq_rm(to, -1, -1);
        at(to).mem.seq_cp(from, to, -1, -1);
        for (llama_context * context : contexts()) {
            settle_copy(*context, from, to);
        }
        at(to).prompt.tokens = at(from).prompt.tokens.clone();
        at(to).prompt.tokens.keep_first(tokens);
        at(to).prompt.checkpoints = at(from).prompt.checkpoints;
    }

    void stash(int32_t id) override {
        if (stash_ && at(id).prompt_save(*stash_)) {
            stash_->update();
        }
    }

    // The server passes over an entry of which less than a quarter would be kept.
    Stashed best_stashed(int32_t id) const override {
        Stashed best;
        if (stash_) {
            for (const auto & entry : stash_->states) {
                const auto common = static_cast<int32_t>(entry.prompt.tokens.get_common_prefix(at(id).task->tokens));
                if (common > best.common && 4 * common >= entry.prompt.n_tokens()) {
                    best = {common, entry.prompt.n_tokens()};
                }
            }
        }
        return best;
    }

    void load_stashed(int32_t id) override {
        at(id).prompt_clear();
        if (!by_version::load(at(id), *stash_)) {
            at(id).prompt_clear();
        }
    }

private:
    server_slot & at(int32_t id) const { return impl_.slots[id]; }

    // The server goes on from the position that is computed here, which for a window is the checkpoint's last token.
    // Under --swa-full it trusts the cells and reads no checkpoint, unless the model has recurrent layers.
    bool is_sound(int32_t id, const common_prompt_checkpoint & checkpoint, int32_t tokens) const {
        const llama_pos next = std::max(checkpoint.pos_min + 1, checkpoint.pos_max);
        return (!impl_.params_base.swa_full || llama_model_is_hybrid(impl_.model_tgt)) &&
               next <= at(id).prompt.tokens.pos_next(tokens) && can_resume(*impl_.model_tgt, checkpoint.pos_min, next);
    }

    Impl & impl_;
    std::unique_ptr<server_prompt_cache> stash_;
    std::map<const llama_adapter_lora *, std::string> fingerprints_;
};

} // namespace ggml_paged::hooks
