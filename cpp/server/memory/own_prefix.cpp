#include "cpp/server/memory/own_prefix.h"

#include "cpp/llama/memory/opaque_state.h"

#include <algorithm>

namespace ggml_paged {

int32_t load_best_checkpoint(const std::vector<llama_context *> & contexts, const Slots & slots, int32_t slot,
                             const Prefix & prompt, int32_t tokens) {
    const std::vector<Slots::Checkpoint> checkpoints = slots.checkpoints(slot);
    const Slots::Checkpoint * best = nullptr;
    int32_t best_length = 0;
    for (const Slots::Checkpoint & checkpoint : checkpoints) {
        const auto length = static_cast<int32_t>(std::min<int64_t>(tokens, checkpoint.tokens));
        if (length > best_length &&
            can_resume(*llama_get_model(contexts[0]), checkpoint.min_position, prompt.position_after(length))) {
            best = &checkpoint;
            best_length = length;
        }
    }
    for (size_t i = 0; best != nullptr && i < contexts.size(); ++i) {
        const auto [bytes, size] = best->states[i];
        const bool is_absent = i > 0 && size == 0;
        if (!is_absent &&
            llama_state_seq_set_data_ext(contexts[i], bytes, size, slot, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) != size) {
            return 0;
        }
    }
    return best_length;
}

int32_t tokens_after_shifting(const std::vector<int32_t> & held, const Prefix & prompt, int32_t common,
                              int32_t min_run) {
    auto wanted = prompt.tokens.begin() + common;
    for (auto from = held.begin() + common; from != held.end() && wanted != prompt.tokens.end();) {
        const auto [held_end, wanted_end] = std::mismatch(from, held.end(), wanted, prompt.tokens.end());
        if (held_end - from >= min_run) {
            from = held_end;
            wanted = wanted_end;
        } else {
            ++from;
        }
    }
    return static_cast<int32_t>(wanted - prompt.tokens.begin());
}

} // namespace ggml_paged
