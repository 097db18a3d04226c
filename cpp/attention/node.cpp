#include "cpp/attention/node.h"

#include "cpp/attention/backend.h"
#include "cpp/attention/tensor_rows.h"
#include "cpp/common/error.h"

#include <cstring>

namespace ggml_paged {
namespace {

// The magic number lets a ggml back end other than the CPU's recognise the node.
struct NodeParams {
    Backend * backend;
    uint32_t magic;
    float scale;
    float softcap;
    bool has_slopes;
    bool has_sinks;
    bool has_tables;
    bool unused; // This fills the padding, since ggml-cuda compares the bytes to decide whether to reuse a CUDA graph.
};

constexpr uint32_t node_magic = 0x50414745; // "PAGE"
constexpr size_t params_offset = GGML_MAX_OP_PARAMS - sizeof(NodeParams);
static_assert(sizeof(NodeParams) <= node_params_bytes);

NodeParams params_of(const ggml_tensor & tensor) {
    NodeParams params;
    std::memcpy(&params, reinterpret_cast<const char *>(tensor.op_params) + params_offset, sizeof(params));
    return params;
}

// ggml-cpu calls this on each of its threads.
void compute(ggml_tensor * node, int thread, int threads, void * backend) {
    const Node inputs = read_node(*node);
    Operands operands{};
    operands.q = static_cast<const char *>(inputs.q->data);
    operands.q_head_stride = inputs.q->nb[1];
    operands.q_row_stride = inputs.q->nb[2];
    operands.k = rows_of(*inputs.k);
    operands.v = rows_of(*inputs.v);
    operands.slopes = floats_of(inputs.slopes);
    operands.sinks = floats_of(inputs.sinks);
    operands.scale = inputs.scale;
    operands.softcap = inputs.softcap;
    operands.result = static_cast<float *>(node->data);
    static_cast<Backend *>(backend)->run(operands, thread, threads);
}

} // namespace

ggml_tensor * write_node(ggml_context * ctx, const Node & node, const std::array<int64_t, 3> & shape,
                         Backend & backend) {
    // ggml takes the first null source for the end of the list, so the optional ones are packed.
    std::array<ggml_tensor *, 6> sources{};
    int count = 0;
    for (ggml_tensor * source : {node.q, node.k, node.v, node.slopes, node.sinks, node.tables}) {
        if (source != nullptr) {
            sources[count++] = source;
        }
    }
    ggml_tensor * tensor = ggml_custom_4d(ctx, GGML_TYPE_F32, shape[0], shape[1], shape[2], 1, sources.data(), count,
                                          compute, GGML_N_TASKS_MAX, &backend);
    NodeParams params{};
    params.backend = &backend;
    params.magic = node_magic;
    params.scale = node.scale;
    params.softcap = node.softcap;
    params.has_slopes = node.slopes != nullptr;
    params.has_sinks = node.sinks != nullptr;
    params.has_tables = node.tables != nullptr;
    std::memcpy(reinterpret_cast<char *>(tensor->op_params) + params_offset, &params, sizeof(params));
    return ggml_set_name(tensor, "paged_attention");
}

Node read_node(const ggml_tensor & tensor) {
    const NodeParams params = params_of(tensor);
    ggml_tensor * const * source = tensor.src;
    const auto next = [&](bool present) { return present ? *source++ : nullptr; };
    return {next(true),
            next(true),
            next(true),
            next(params.has_slopes),
            next(params.has_sinks),
            next(params.has_tables),
            params.scale,
            params.softcap};
}

Backend & backend_of(const ggml_tensor & tensor) {
    return *params_of(tensor).backend;
}

void check_context_memory(ggml_context * ctx, size_t tensors, size_t data_bytes) {
    const size_t needed =
        tensors * ggml_tensor_overhead() + (ggml_get_no_alloc(ctx) ? 0 : GGML_PAD(data_bytes, GGML_MEM_ALIGN));
    const size_t left = ggml_get_mem_size(ctx) - ggml_used_mem(ctx);
    if (needed > left) {
        fail(GGML_PAGED_OUT_OF_MEMORY, "the node needs ", needed, " bytes but the ggml context has ", left, " left");
    }
}

} // namespace ggml_paged
