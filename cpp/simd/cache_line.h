// The size of a CPU cache line, which is a whole number of vectors in every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ggml_paged {

constexpr int32_t line_floats = 16;
constexpr size_t line_bytes = line_floats * sizeof(float);

} // namespace ggml_paged
