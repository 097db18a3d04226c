// Host memory for the KV cache that costs nothing until it is written.
#pragma once

#include <ggml-backend.h>

namespace ggml_paged {

// The CPU's buffer type, but that clearing a buffer drops its pages rather than write to every one.
ggml_backend_buffer_type_t lazy_buffer_type();

// Drops the whole pages within those bytes of such a buffer. They read as zeros afterwards.
void drop_pages(void * data, size_t bytes);

} // namespace ggml_paged
