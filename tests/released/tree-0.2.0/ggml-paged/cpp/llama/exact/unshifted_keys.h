// Protects other sequences from a K-shift in exact mode. To shift one sequence, llama.cpp rotates every key in the
// cache, most of them by an angle of zero. That may round a key again, and under YaRN it scales the key.
#pragma once

#include <memory>

struct llama_context;
class llama_kv_cache;

namespace ggml_paged {

// In exact mode, saves the keys that a K-shift should leave alone, and restores them when the result is destroyed.
std::shared_ptr<void> keep_unshifted_keys(const llama_context & context, const llama_kv_cache & cache);

} // namespace ggml_paged
