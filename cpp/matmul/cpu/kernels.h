// Chooses among the builds of kernel.cpp at run time, and tells which of ggml's weights they can read.
#pragma once

#include "cpp/matmul/cpu/kernel.h"
#include "cpp/simd/int8/isa.h"

#include <ggml.h>

#include <optional>

namespace ggml_paged {

// `isa` must be among supported_int8_isas().
GGML_PAGED_API KernelTable kernel_table(Int8Isa isa);

// Returns the format of a model's weights, or nothing if no kernel can read them: they are of another type or shape, on
// a GPU, in a layout such as AMX's, or not loaded.
GGML_PAGED_API std::optional<WeightFormat> format_of(const ggml_tensor & weights);

} // namespace ggml_paged
