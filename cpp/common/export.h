// GGML_PAGED_CLASS_API exports a class to our own libraries and tests. On Windows, where only a patched tree is built,
// what llama-server needs is exported one function at a time: MSVC would compile even the copy operators of an exported
// class.
#pragma once

#ifdef _WIN32
#define GGML_PAGED_CLASS_API
#else
#define GGML_PAGED_CLASS_API __attribute__((visibility("default")))
#endif
