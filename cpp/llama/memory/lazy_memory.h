// Provides host memory that is committed only when it is written: for the KV cache, recurrent state and the logits.
#pragma once

#include <ggml-backend.h>

namespace ggml_paged {

// Returns a buffer type like the CPU's, except that zeroing its memory discards the pages instead of writing to them.
ggml_backend_buffer_type_t lazy_buffer_type();

} // namespace ggml_paged
