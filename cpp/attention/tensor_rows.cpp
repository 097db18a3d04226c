#include "cpp/attention/tensor_rows.h"

#include <cstring>

namespace ggml_paged {
namespace {

void copy_floats(const void * from, float * to, int64_t count) {
    std::memcpy(to, from, count * sizeof(float));
}

} // namespace

ggml_to_float_t converter_of(ggml_type type) {
    return type == GGML_TYPE_F32 ? copy_floats : ggml_get_type_traits(type)->to_float;
}

Rows rows_of(const ggml_tensor & tensor) {
    Rows rows{};
    rows.data = static_cast<const char *>(tensor.data);
    rows.head_stride = tensor.nb[1];
    rows.cell_stride = tensor.nb[2];
    rows.head_bytes = ggml_row_size(tensor.type, tensor.ne[0]);
    rows.dim = static_cast<int32_t>(tensor.ne[0]);
    rows.to_float = converter_of(tensor.type);
    switch (tensor.type) {
        case GGML_TYPE_F16: rows.type = Rows::Type::f16; break;
        case GGML_TYPE_BF16: rows.type = Rows::Type::bf16; break;
        case GGML_TYPE_F32: rows.type = Rows::Type::f32; break;
        case GGML_TYPE_Q8_0: rows.type = Rows::Type::q8_0; break;
        case GGML_TYPE_Q4_0: rows.type = Rows::Type::q4_0; break;
        default: rows.type = Rows::Type::other;
    }
    return rows;
}

} // namespace ggml_paged
