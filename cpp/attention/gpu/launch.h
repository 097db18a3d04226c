// Which kernel takes some operands, and what a launch needs beside them.
#pragma once

#include "cpp/attention/gpu/device.h"

#include <ggml.h>

namespace ggml_paged::gpu {

// Throws for a type that no kernel reads.
Type type_of(ggml_type type, const char * name);
ggml_type ggml_type_of(Type type);

// Throws if even the plain kernel could not address them. A null pointer counts as aligned, here and below.
void check_alignment(const Arguments & arguments);

// Null if the tensor-core kernel takes them.
const char * why_not_tensor(const Arguments & arguments);

size_t state_bytes(const Grid & grid, int32_t v_dim);

// `memory` has state_bytes, and is aligned to 16.
void place_states(Arguments & arguments, void * memory);

} // namespace ggml_paged::gpu
