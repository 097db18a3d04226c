// Tests whether stored KV was computed with the same rounding as this context's, by computing a block. Kernel names and
// versions cannot show that, because another compiler, math library or fork can change the last bits too.
#pragma once

#include "cpp/cache/swap/store.h"

#include <string>

struct llama_context;

namespace ggml_paged {

// Both functions compute one block in a context that is in exact mode and holds no KV. They leave it empty and without
// adapters, and throw if the block cannot be computed.

// Returns a digest of the KV and the logits of fixed tokens.
std::string digest_of_arithmetic(llama_context & context);

// True if computing the block's tokens gives the stored KV, bit for bit.
bool reproduces(llama_context & context, const FirstBlock & block);

} // namespace ggml_paged
