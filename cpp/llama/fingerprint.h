#pragma once

#include "ggml_paged/common.h"

#include <string>

struct llama_context;
struct llama_model;

namespace ggml_paged {

// A hash of all the bytes of a GGUF file, and of its other parts if it is the first of several.
GGML_PAGED_API std::string fingerprint_of(const std::string & path);

// What binds a store's files to the weights, the KV type, the RoPE factors and, in exact mode, the arithmetic.
GGML_PAGED_API std::string model_id_of(const std::string & path, const std::string & kv_type,
                                       const llama_context & context);

// Whether this processor repacks any of the layers' weights, unless it is told not to. That changes how they round.
GGML_PAGED_API bool has_weights_to_repack(const llama_model & model);

// An adapter's part of a prefix's scope. The salt comes after all of them, so that none can pass for an adapter.
inline std::string adapter_scope(const std::string & fingerprint, float scale) {
    return fingerprint + " " + std::string(reinterpret_cast<const char *>(&scale), sizeof(scale));
}

} // namespace ggml_paged
