// The op as a node of a ggml graph.
#include "cpp/attention/op.h"

#include "cpp/common/arguments.h"

#include <array>
#include <cmath>
#include <cstring>

namespace ggml_paged {
namespace {

// The node is a GGML_OP_CUSTOM, because a new enum value would conflict with every op that ggml adds. This lies at the
// end of its op_params, which ggml leaves unused. The magic number lets another back end know the node.
struct NodeParams {
    uint32_t magic;
    float scale;
    float softcap;
    bool has_slopes;
    bool has_sinks;
};

constexpr uint32_t node_magic = 0x50414745; // "PAGE"
constexpr size_t node_params_offset = GGML_MAX_OP_PARAMS - sizeof(NodeParams);
static_assert(node_params_offset >= 3 * sizeof(void *), "ggml keeps a function, a count and a pointer at the start");

void copy_floats(const void * from, float * to, int64_t count) {
    std::memcpy(to, from, count * sizeof(float));
}

ggml_to_float_t converter_of(ggml_type type) {
    return type == GGML_TYPE_F32 ? copy_floats : ggml_get_type_traits(type)->to_float;
}

Rows rows_of(const ggml_tensor & tensor) {
    Rows rows{};
    rows.data = static_cast<const char *>(tensor.data);
    rows.head_stride = tensor.nb[1];
    rows.slot_stride = tensor.nb[2];
    rows.head_bytes = ggml_row_size(tensor.type, tensor.ne[0]);
    rows.dim = static_cast<int32_t>(tensor.ne[0]);
    rows.to_float = converter_of(tensor.type);
    switch (tensor.type) {
        case GGML_TYPE_F16: rows.type = Rows::Type::f16; break;
        case GGML_TYPE_F32: rows.type = Rows::Type::f32; break;
        default: rows.type = Rows::Type::other;
    }
    return rows;
}

void compute(ggml_tensor * node, int thread, int threads, void * plan) {
    NodeParams params;
    std::memcpy(&params, reinterpret_cast<const char *>(node->op_params) + node_params_offset, sizeof(params));

    ggml_tensor * const * source = node->src;
    Operands operands{};
    operands.q = static_cast<const char *>(source[0]->data);
    operands.q_head_stride = source[0]->nb[1];
    operands.q_row_stride = source[0]->nb[2];
    operands.k = rows_of(*source[1]);
    operands.v = rows_of(*source[2]);
    source += 3;
    operands.slopes = params.has_slopes ? static_cast<const float *>((*source++)->data) : nullptr;
    operands.sinks = params.has_sinks ? static_cast<const float *>((*source)->data) : nullptr;
    operands.scale = params.scale;
    operands.softcap = params.softcap;
    operands.result = static_cast<float *>(node->data);
    static_cast<Plan *>(plan)->run(operands, thread, threads);
}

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

// ggml aborts when a context runs out.
void check_room(ggml_context * ctx, const Shape & shape) {
    const size_t result_bytes = sizeof(float) * shape.v_dim * shape.heads * shape.queries;
    const size_t needed =
        ggml_tensor_overhead() + (ggml_get_no_alloc(ctx) ? 0 : GGML_PAD(result_bytes, GGML_MEM_ALIGN));
    const size_t left = ggml_get_mem_size(ctx) - ggml_used_mem(ctx);
    if (needed > left) {
        fail(GGML_PAGED_OUT_OF_MEMORY, "the node needs ", needed, " bytes but the ggml context has ", left, " left");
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

ggml_tensor * add_attention_node(ggml_context * ctx, ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, Plan & plan,
                                 const ggml_paged_attention_params & params) {
    const Shape & shape = plan.shape();
    if (ctx == nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "ctx is NULL");
    }
    check_tensor(q, "q", shape.k_dim, shape.heads, shape.queries);
    check_tensor(k, "k", shape.k_dim, shape.kv_heads, shape.slots);
    check_tensor(v, "v", shape.v_dim, shape.kv_heads, shape.slots);
    check_f32(*q, "q");
    check_kv_type(k->type, shape.k_dim, "k");
    check_kv_type(v->type, shape.v_dim, "v");
    if (std::isinf(params.scale)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "scale is infinite");
    }
    if (!std::isfinite(params.softcap) || params.softcap < 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "softcap is ", params.softcap, " but must be positive, or 0 for none");
    }

    // ggml takes the first null source for the end of the list, so the optional ones are packed.
    std::array<ggml_tensor *, 5> sources{q, k, v};
    int count = 3;
    for (const auto & [tensor, name] : {std::pair(params.alibi_slopes, "alibi_slopes"), {params.sinks, "sinks"}}) {
        if (tensor != nullptr) {
            check_tensor(tensor, name, shape.heads);
            check_f32(*tensor, name);
            sources[count++] = tensor;
        }
    }
    check_room(ctx, shape);

    ggml_tensor * node = ggml_custom_4d(ctx, GGML_TYPE_F32, shape.v_dim, shape.heads, shape.queries, 1, sources.data(),
                                        count, compute, GGML_N_TASKS_MAX, &plan);
    NodeParams stored{};
    stored.magic = node_magic;
    stored.scale = std::isnan(params.scale) ? 1 / std::sqrt(static_cast<float>(shape.k_dim)) : params.scale;
    stored.softcap = params.softcap;
    stored.has_slopes = params.alibi_slopes != nullptr;
    stored.has_sinks = params.sinks != nullptr;
    std::memcpy(reinterpret_cast<char *>(node->op_params) + node_params_offset, &stored, sizeof(stored));
    return ggml_set_name(node, "paged_attention");
}

} // namespace ggml_paged
