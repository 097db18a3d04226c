// Status codes, error messages and the types that the other headers share.
//
// A call that fails returns a status, leaves a message for ggml_paged_last_error() and changes no state.
// A handle may move between threads, but takes one call at a time.
//
// Structs grow at their end from release to release, so each is passed with its size. Start a parameter struct with
// its defaults function, and pass `sizeof` of the struct wherever a function asks for `size`.
#ifndef GGML_PAGED_COMMON_H
#define GGML_PAGED_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef _WIN32
#define GGML_PAGED_API __attribute__((visibility("default")))
#elif defined(GGML_PAGED_BUILDS_DLL) && !defined(__MINGW32__) // One dllexport would stop MinGW exporting all the rest.
#define GGML_PAGED_API __declspec(dllexport)
#else
#define GGML_PAGED_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum ggml_paged_status {
    GGML_PAGED_OK = 0,
    GGML_PAGED_INVALID_ARGUMENT = 1,
    GGML_PAGED_NOT_FOUND = 2,    // no such sequence or request
    GGML_PAGED_EXISTS = 3,       // the sequence is in use
    GGML_PAGED_POOL_FULL = 4,    // the tokens do not fit now, but may once blocks are freed
    GGML_PAGED_TOO_LARGE = 5,    // the request can never fit, or is past a limit
    GGML_PAGED_OUT_OF_ORDER = 6, // another call must come first
    GGML_PAGED_UNSUPPORTED = 7,
    GGML_PAGED_BAD_MODEL = 8, // the model file is missing, damaged or unusable
    GGML_PAGED_OUT_OF_MEMORY = 9,
    GGML_PAGED_INTERNAL = 10, // a broken invariant, or a failure inside ggml or llama.cpp
};

// A run is `length` tokens of one sequence, in consecutive cells and at consecutive positions.
//
// A cell is one token's row in the K and V tensors, and its index is block * block_size + offset. Names in this API
// call a cell a "slot", as vLLM does. That is unrelated to llama-server's slots.
struct ggml_paged_run {
    int32_t slot;
    int32_t length;
    int32_t position;
};

// Returns the enumerator's name in lower case and without its prefix, such as "pool_full".
GGML_PAGED_API const char * ggml_paged_status_name(enum ggml_paged_status status);

// Returns the message of this thread's latest failure. The string is valid until the thread's next failure.
GGML_PAGED_API const char * ggml_paged_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
