// Identifies everything that a token's KV depends on besides the tokens, so that a cached or stored prefix is reused
// only where it is valid. These strings enter the store's keys: changing one orphans existing stores.
#pragma once

#include "ggml_paged/common.h"

#include <string>

struct llama_adapter_lora;
struct llama_context;
struct llama_model;

namespace ggml_paged {

// Returns a hash of all the bytes of a GGUF file, and of the other shards if the file is the first of a split model.
// Throws if a file cannot be read.
GGML_PAGED_API std::string fingerprint_of(const std::string & path);

// Returns the model_id that binds the files of the store in `folder` to the weights, the KV type, the RoPE factors, the
// caller's `settings` and, in exact mode, the arithmetic.
//
// In exact mode this computes a block. So the context must hold no KV, and loses any adapters that were set on it.
GGML_PAGED_API std::string bind_to_store(const std::string & folder, const std::string & model_path,
                                         const std::string & kv_type, const std::string & settings,
                                         llama_context & context);

// Returns what identifies an adapter's effect on the context's KV, given the fingerprint of its file.
GGML_PAGED_API std::string fingerprint_of_adapter(const std::string & file_fingerprint,
                                                  const llama_adapter_lora & adapter, const llama_context & context);

// True if ggml would repack any of the layers' weights on this CPU, were repacking enabled. Repacked weights round
// differently.
GGML_PAGED_API bool has_weights_to_repack(const llama_model & model);

// Returns a LoRA adapter's part of a prefix's scope. Callers put the cache salt after all the adapters' parts, so that
// no salt gives the same scope as an adapter.
inline std::string adapter_scope(const std::string & fingerprint, float scale) {
    return fingerprint + " " + std::string(reinterpret_cast<const char *>(&scale), sizeof(scale));
}

} // namespace ggml_paged
