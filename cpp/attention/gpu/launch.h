// Prepares a launch: checks which kernel can take the arguments, and lays out the memory for the softmax states.
#pragma once

#include "cpp/attention/gpu/device.h"

#include <ggml.h>

namespace ggml_paged::gpu {

// This is the largest head size that the tensor-core kernel takes.
constexpr int32_t max_tensor_dim = 256;

// Throws for a type that no kernel reads. `name` is the tensor's name in the error message.
Type type_of(ggml_type type, const char * name);
ggml_type ggml_type_of(Type type);

// Throws if q, K, V or the result is misaligned even for the plain kernel. A null pointer counts as aligned, here and
// in why_not_tensor.
void check_alignment(const Arguments & arguments);

// Returns why the tensor-core kernel cannot take these arguments, or null if it can.
const char * why_not_tensor(const Arguments & arguments);

// Returns the bytes of device memory for the softmax states that split-K and cascade attention leave to be merged.
size_t state_bytes(const Grid & grid, int32_t v_dim);

// Points the arguments' softmax states into `memory`, which must hold state_bytes and be aligned to 16 bytes.
void place_states(Arguments & arguments, void * memory);

} // namespace ggml_paged::gpu
