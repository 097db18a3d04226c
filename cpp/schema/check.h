// Checks that llama.cpp's grammar for a JSON schema allows only JSON that satisfies the schema. Its converter skips
// whatever it cannot express, so the engine and llama-server both refuse a schema that fails this check.
#pragma once

#include "cpp/versions/json.h"

namespace ggml_paged {

// Throws std::invalid_argument, with the first keyword that the grammar would not enforce and that keyword's place.
void require_enforceable(const by_version::Json & schema);

} // namespace ggml_paged
