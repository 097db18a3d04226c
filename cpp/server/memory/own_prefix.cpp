#include "cpp/server/memory/own_prefix.h"

#include "cpp/llama/memory/opaque_state.h"

#include <algorithm>
#include <tuple>

namespace ggml_paged {
namespace {

using TokenIterator = std::vector<int32_t>::const_iterator;

// Returns where the `length` tokens at `run` first occur from `begin` to `end`, or `end` if they do not. This is the
// search of Knuth, Morris and Pratt, because the standard library's take quadratic time on text that repeats.
TokenIterator find_run(TokenIterator begin, TokenIterator end, TokenIterator run, int32_t length) {
    std::vector<int32_t> borders(length + 1); // [i] The run's first i tokens end with this many of its first tokens.
    const auto extend = [&](int32_t matched, int32_t token) {
        while (matched > 0 && run[matched] != token) {
            matched = borders[matched];
        }
        return run[matched] == token ? matched + 1 : 0;
    };
    for (int32_t i = 1; i < length; ++i) {
        borders[i + 1] = extend(borders[i], run[i]);
    }
    for (int32_t matched = 0; begin != end;) {
        matched = extend(matched, *begin++);
        if (matched == length) {
            return begin - length;
        }
    }
    return end;
}

} // namespace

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
    for (auto from = held.begin() + common; std::min(held.end() - from, prompt.tokens.end() - wanted) >= min_run;) {
        from = find_run(from, held.end(), wanted, min_run);
        std::tie(from, wanted) = std::mismatch(from, held.end(), wanted, prompt.tokens.end());
    }
    return static_cast<int32_t>(wanted - prompt.tokens.begin());
}

} // namespace ggml_paged
