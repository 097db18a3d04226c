// Tells one arithmetic from another by what it computes. Names and versions are not enough: another compiler, math
// library or fork can change the last bits too.
#pragma once

#include "cpp/cache/swap/store.h"

#include <string>

struct llama_context;

namespace ggml_paged {

// Both functions compute one block in a context that is in exact mode and holds no KV. They leave it empty and without
// adapters, and throw if the block cannot be computed.

// Returns a digest of the KV and the logits of fixed tokens.
std::string digest_of_arithmetic(llama_context & context);

// True if the context gives the block's tokens just the KV that was stored for them.
bool reproduces(llama_context & context, const FirstBlock & block);

} // namespace ggml_paged
