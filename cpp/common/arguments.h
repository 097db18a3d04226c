// Checks the arguments of C API calls, and copies structs whose size may be that of another release.
#pragma once

#include "cpp/common/error.h"

#include <algorithm>
#include <cstring>

namespace ggml_paged {

template <typename T>
T & required(T * pointer, const char * name) {
    if (pointer == nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " is NULL");
    }
    return *pointer;
}

// An empty array may be NULL.
inline void require_array(const void * array, int64_t count, const char * name) {
    if (count < 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " has a negative length, ", count);
    }
    if (count > 0 && array == nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " is NULL");
    }
}

inline void require_range(int64_t value, int64_t low, int64_t high, const char * name) {
    if (value < low || value > high) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " is ", value, " but must be from ", low, " to ", high);
    }
}

inline void require_at_least(int64_t value, int64_t low, const char * name) {
    if (value < low) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " is ", value, " but must be at least ", low);
    }
}

// Refuses a size that is valid in itself, but past a limit in docs/limits.md.
inline void require_within_limit(int64_t value, int64_t limit, const char * name) {
    if (value > limit) {
        fail(GGML_PAGED_TOO_LARGE, name, " is ", value, " but the limit is ", limit);
    }
}

// Writes as much of `value` as the caller's struct can hold.
template <typename T>
void write_struct(const T & value, T * out, size_t size, const char * name) {
    std::memcpy(&required(out, name), &value, std::min(size, sizeof(T)));
}

// Implements a call that takes a value from a queue, if there is one. `get` removes the value and returns it as an
// optional. The output arguments are checked first, so that a call with bad arguments loses no value.
template <typename T, typename Get>
void write_if_found(const Get & get, T * out, size_t size, bool * found, const char * name) {
    required(out, name);
    require_range(static_cast<int64_t>(size), sizeof(int64_t), INT32_MAX, "size");
    bool & any = required(found, "found");
    const auto value = get();
    any = value.has_value();
    if (value) {
        write_struct(*value, out, size, name);
    }
}

template <typename T>
void write_defaults(T defaults, T * out, size_t size) {
    if (out != nullptr) {
        defaults.size = std::min(size, sizeof(T));
        std::memcpy(out, &defaults, defaults.size);
    }
}

// Returns a copy of the caller's struct. If the caller was compiled against a shorter struct, the fields that it lacks
// get their defaults. NULL gives all the defaults.
template <typename T>
T read_params(const T * given, void (*set_defaults)(T *, size_t)) {
    T params;
    set_defaults(&params, sizeof(T));
    if (given != nullptr) {
        if (given->size < sizeof(size_t) || given->size > sizeof(T)) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "a parameter struct gives its size as ", given->size, " where ",
                 sizeof(T), " is expected: start it with its defaults function");
        }
        std::memcpy(&params, given, given->size);
    }
    return params;
}

} // namespace ggml_paged
