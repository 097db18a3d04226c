// Reads the elements and the parameters of ggml's tensors.
#pragma once

#include <ggml.h>

#include <cstring>

namespace ggml_paged {

template <typename T>
T * element_of(const ggml_tensor & tensor, int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) {
    return reinterpret_cast<T *>(static_cast<char *>(tensor.data) + i0 * tensor.nb[0] + i1 * tensor.nb[1] +
                                 i2 * tensor.nb[2] + i3 * tensor.nb[3]);
}

inline bool has_float_rows(const ggml_tensor * tensor) {
    return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float);
}

// Returns the value that lies `offset` bytes into the node's op_params.
template <typename Value>
Value op_param(const ggml_tensor & node, size_t offset) {
    Value value;
    std::memcpy(&value, reinterpret_cast<const char *>(node.op_params) + offset, sizeof(value));
    return value;
}

template <typename Value>
void set_op_param(ggml_tensor & node, size_t offset, const Value & value) {
    std::memcpy(reinterpret_cast<char *>(node.op_params) + offset, &value, sizeof(value));
}

} // namespace ggml_paged
