#include "cpp/attention/gpu/node.h"

#include "cpp/attention/gpu/launch.h"
#include "cpp/attention/tensor_rows.h"
#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"
#include "cuda/hooks/ggml-paged-cuda-hooks.h"

#include <cstring>

namespace ggml_paged::gpu {
namespace {

static_assert(hooks::cuda_tag_offset + sizeof(hooks::CudaTag) + node_params_bytes <= GGML_MAX_OP_PARAMS);

KvRows kv_rows_of(const ggml_tensor & tensor, const char * name) {
    const auto rows = rows_of(tensor);
    const Type type = type_of(tensor.type, name);
    return {rows.data, rows.head_stride, rows.cell_stride, static_cast<int32_t>(rows.head_bytes), rows.dim, type};
}

size_t padded_result_bytes(const Shape & shape) {
    return round_up<size_t>(sizeof(float) * shape.v_dim * shape.heads * shape.queries, 128);
}

// ggml-cuda calls this function through the node's CudaTag. It replays a captured CUDA graph for as long as the node's
// bytes stay the same, so the launch must depend on nothing else. The kernel is therefore a template argument, which
// makes it part of the function pointer in those bytes. The grid follows from the shapes and the GPU.
template <Kernel Chosen>
bool launch_node(const ggml_tensor * tensor, void * stream) {
    const ggml_paged_status status = guard([&] {
        const Node node = read_node(*tensor);
        const auto & backend = static_cast<const GpuBackend &>(backend_of(*tensor));
        Arguments arguments = arguments_of(node, static_cast<float *>(tensor->data));
        arguments.grid = backend.grid();
        arguments.tables = static_cast<const int32_t *>(node.tables->data);
        place_states(arguments, static_cast<char *>(tensor->data) + padded_result_bytes(backend.shape()));
        backend.launch(Chosen, arguments, stream);
    });
    if (status != GGML_PAGED_OK) {
        warn_once(ggml_paged_last_error());
    }
    return status == GGML_PAGED_OK;
}

} // namespace

Arguments arguments_of(const Node & node, float * result) {
    Arguments a{};
    a.q = static_cast<const char *>(node.q->data);
    a.q_head_stride = node.q->nb[1];
    a.q_row_stride = node.q->nb[2];
    a.k = kv_rows_of(*node.k, "k");
    a.v = kv_rows_of(*node.v, "v");
    a.scale = node.scale;
    a.softcap = node.softcap;
    a.slopes = floats_of(node.slopes);
    a.sinks = floats_of(node.sinks);
    a.result = result;
    return a;
}

void check_tables(const ggml_tensor * tables) {
    if (required(tables, "cuda_tables").type != GGML_TYPE_I32 || !ggml_is_vector(tables) ||
        !ggml_is_contiguous(tables)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "cuda_tables must be a contiguous i32 vector");
    }
}

ggml_tensor * GpuBackend::add_node(ggml_context * ctx, const Node & node) {
    const Shape & shape = this->shape();
    const size_t bytes = padded_result_bytes(shape) + state_bytes(grid_, shape.v_dim);
    check_tables(node.tables);
    check_context_memory(ctx, 2, bytes);
    const Kernel kernel = choose_kernel(arguments_of(node, nullptr));

    ggml_tensor * tensor = write_node(ctx, node, {static_cast<int64_t>(bytes / sizeof(float)), 1, 1}, *this);
    const hooks::CudaTag tag = {kernel == Kernel::tensor ? launch_node<Kernel::tensor> : launch_node<Kernel::plain>};
    std::memcpy(reinterpret_cast<char *>(tensor->op_params) + hooks::cuda_tag_offset, &tag, sizeof(tag));
    std::memcpy(tensor->padding, &hooks::cuda_mark, sizeof(hooks::cuda_mark));
    const size_t head_bytes = sizeof(float) * shape.v_dim;
    return ggml_view_3d(ctx, tensor, shape.v_dim, shape.heads, shape.queries, head_bytes, head_bytes * shape.heads, 0);
}

} // namespace ggml_paged::gpu
