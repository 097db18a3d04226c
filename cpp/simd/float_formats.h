// Reads f32, f16 and bf16 values as vectors of f32.
#pragma once

#include "cpp/simd/vector.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Values are read in groups of 32, because ggml's q8_0 and q4_0 store that many with one scale. One loop can then take
// either a float format or a quantised format as its template argument.
constexpr int group_values = 32;
constexpr int group_vectors = group_values / lanes;

// In each format, read(group, i) returns the vector that lies `i` vectors after the start of `group`.
struct F32 {
    static constexpr bool quantised = false;
    static constexpr size_t group_bytes = sizeof(float) * group_values;

    static Vec read(const char * group, size_t i) { return load(reinterpret_cast<const float *>(group) + i * lanes); }
};

struct F16 {
    static constexpr bool quantised = false;
    static constexpr size_t group_bytes = sizeof(uint16_t) * group_values;

    static Vec read(const char * group, size_t i) { return load_f16(group + i * lanes * sizeof(uint16_t)); }
};

struct Bf16 {
    static constexpr bool quantised = false;
    static constexpr size_t group_bytes = sizeof(uint16_t) * group_values;

    static Vec read(const char * group, size_t i) { return load_bf16(group + i * lanes * sizeof(uint16_t)); }
};

} // namespace ggml_paged::GGML_PAGED_ISA
