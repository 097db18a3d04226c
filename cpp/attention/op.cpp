#include "cpp/attention/op.h"

#include "cpp/attention/tensor_rows.h"
#include "cpp/common/arguments.h"

#include <cmath>

namespace ggml_paged {
namespace {

void check_tensor(const ggml_tensor * tensor, const char * name, int64_t ne0, int64_t ne1 = 1, int64_t ne2 = 1) {
    const int64_t * ne = required(tensor, name).ne;
    if (ne[0] != ne0 || ne[1] != ne1 || ne[2] != ne2 || ne[3] != 1) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " has shape [", ne[0], ", ", ne[1], ", ", ne[2], ", ", ne[3],
             "] but the plan expects [", ne0, ", ", ne1, ", ", ne2, ", 1]");
    }
    if (tensor->nb[0] != ggml_type_size(tensor->type)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the first dimension of ", name, " is not contiguous");
    }
}

void check_f32(const ggml_tensor & tensor, const char * name) {
    if (tensor.type != GGML_TYPE_F32) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " is ", ggml_type_name(tensor.type), " but must be f32");
    }
}

} // namespace

void check_kv_type(ggml_type type, int32_t dim, const char * name) {
    if (converter_of(type) == nullptr) {
        fail(GGML_PAGED_UNSUPPORTED, name, " is ", ggml_type_name(type), ", which ggml cannot convert to f32");
    }
    if (dim % ggml_blck_size(type) != 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " is ", ggml_type_name(type), ", whose groups of ",
             ggml_blck_size(type), " do not divide the head size, ", dim);
    }
}

Node checked_node(ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, const Shape & shape,
                  const ggml_paged_attention_params & params) {
    check_tensor(q, "q", shape.k_dim, shape.heads, shape.queries);
    check_tensor(k, "k", shape.k_dim, shape.kv_heads, shape.cells);
    check_tensor(v, "v", shape.v_dim, shape.kv_heads, shape.cells);
    check_f32(*q, "q");
    check_kv_type(k->type, shape.k_dim, "k");
    check_kv_type(v->type, shape.v_dim, "v");
    if (std::isinf(params.scale)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "scale is infinite");
    }
    if (!std::isfinite(params.softcap) || params.softcap < 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "softcap is ", params.softcap, " but must be positive, or 0 for none");
    }
    for (const auto & [tensor, name] : {std::pair(params.alibi_slopes, "alibi_slopes"), {params.sinks, "sinks"}}) {
        if (tensor != nullptr) {
            check_tensor(tensor, name, shape.heads);
            check_f32(*tensor, name);
        }
    }
    const float scale = std::isnan(params.scale) ? 1 / std::sqrt(static_cast<float>(shape.k_dim)) : params.scale;
    return {q, k, v, params.alibi_slopes, params.sinks, params.cuda_tables, scale, params.softcap};
}

} // namespace ggml_paged
