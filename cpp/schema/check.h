// Makes llama.cpp's grammar for a JSON schema allow only JSON that satisfies the schema. llama.cpp's schema-to-grammar
// converter skips what it cannot express, so the engine and the server give it a stricter schema, or refuse the schema.
#pragma once

#include "cpp/versions/json.h"

namespace ggml_paged {

// Returns the schema for the converter. Throws std::invalid_argument, with the first keyword that cannot be enforced
// and that keyword's place.
by_version::Json enforceable_schema(const by_version::Json & schema);

} // namespace ggml_paged
