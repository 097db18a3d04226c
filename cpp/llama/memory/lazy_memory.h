// Provides host memory that is committed only when it is written: for the KV cache, recurrent state and the logits.
#pragma once

#include <ggml-backend.h>

namespace ggml_paged {

// Returns a buffer type like the CPU's, except that zeroing its memory discards the pages instead of writing to them.
ggml_backend_buffer_type_t lazy_buffer_type();

// Discards the whole pages within a range of a lazy buffer. They read as zeros afterwards.
void drop_pages(void * data, size_t bytes);

} // namespace ggml_paged
