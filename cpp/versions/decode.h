// Wraps llama_decode, which newer trees deprecate although older trees have no other way to decode.
#pragma once

#include <llama.h>

namespace ggml_paged::by_version {

#ifdef __GNUC__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#endif

// Appends the tokens to sequence 0, and returns llama_decode's status.
inline int32_t decode(llama_context & context, llama_token * tokens, int32_t count) {
    return llama_decode(&context, llama_batch_get_one(tokens, count));
}

#ifdef __GNUC__
#pragma GCC diagnostic pop
#endif

} // namespace ggml_paged::by_version
