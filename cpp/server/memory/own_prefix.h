// What a request can reuse of the KV that its own slot holds, in ways that the prefix index does not offer.
#pragma once

#include "cpp/cache/coordinator.h"
#include "cpp/server/slots.h"

namespace ggml_paged {

// Cuts the slot's memory back to its first `tokens`. If a layer cannot resume there and `loads_checkpoint` is set,
// tries llama-server's checkpoints before that point. Returns how many tokens are left, which may be 0.
int32_t cut_back(Coordinator & cache, Slots & slots, int32_t slot, int32_t tokens, bool loads_checkpoint);

// Under --cache-reuse, llama-server goes on past the `common` tokens of the slot and the prompt. It finds the prompt's
// next tokens further on in the slot, in runs of at least `min_run`, and shifts their KV into place. This returns how
// many of the prompt's tokens it will then have.
int32_t tokens_after_shifting(const Slots & slots, int32_t slot, const Prefix & prompt, int32_t common,
                              int32_t min_run);

} // namespace ggml_paged
