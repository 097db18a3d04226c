// GGML_PAGED_CLASS_API exports a class to our own libraries and tests. It does nothing on Windows, because MSVC would
// instantiate an exported class's copy operators even if they cannot compile. Only a patched tree is built there, and
// the functions that llama-server needs are exported one by one.
#pragma once

#ifdef _WIN32
#define GGML_PAGED_CLASS_API
#else
#define GGML_PAGED_CLASS_API __attribute__((visibility("default")))
#endif
