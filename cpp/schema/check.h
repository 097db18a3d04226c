// Sees to it that llama.cpp's grammar for a JSON schema allows only JSON that satisfies the schema. Its converter skips
// whatever it cannot express, so the engine and llama-server both give it a stricter schema, or else refuse.
#pragma once

#include "cpp/versions/json.h"

namespace ggml_paged {

// Returns the schema for the converter. Throws std::invalid_argument, with the first keyword that cannot be enforced
// and that keyword's place.
by_version::Json enforceable_schema(const by_version::Json & schema);

} // namespace ggml_paged
