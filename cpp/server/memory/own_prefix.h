// What a request can reuse of the KV that its own slot holds, in ways that the prefix index does not offer.
#pragma once

#include "cpp/server/slots.h"

namespace ggml_paged {

// Loads the checkpoint of llama-server's that lets decoding resume after the most of the prompt's first `tokens`.
// Returns that number, at which the caller must truncate the slot's KV, or 0.
int32_t load_best_checkpoint(const std::vector<llama_context *> & contexts, const Slots & slots, int32_t slot,
                             const Prefix & prompt, int32_t tokens);

// Under --cache-reuse, llama-server goes on past the `common` tokens of what a slot has `held` and the prompt. It finds
// the prompt's next tokens further on in the slot, in runs of at least `min_run`, and shifts their KV into place. This
// returns how many of the prompt's tokens it will then have, in linear time. `min_run` must be positive.
GGML_PAGED_API int32_t tokens_after_shifting(const std::vector<int32_t> & held, const Prefix & prompt, int32_t common,
                                             int32_t min_run);

} // namespace ggml_paged
