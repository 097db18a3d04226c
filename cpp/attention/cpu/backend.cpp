#include "cpp/attention/cpu/backend.h"

#include "cpp/common/ggml_cpu.h"

namespace ggml_paged {

ggml_tensor * CpuBackend::add_node(ggml_context * ctx, const Node & node) {
    if (node.tables != nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "cuda_tables is set, but the plan is for the CPU: set its cuda_device");
    }
    check_context_memory(ctx, 1, sizeof(float) * shape().v_dim * shape().heads * shape().queries);
    return write_node(ctx, node, {shape().v_dim, shape().heads, shape().queries}, *this);
}

// The op runs as a graph of one node, so that ggml provides the threads.
void CpuBackend::compute(const Node & node, float * result, void * /*stream*/) {
    constexpr size_t most_tensors = 8;
    const size_t bytes = ggml_tensor_overhead() + ggml_graph_overhead_custom(most_tensors, false);
    const ggml_context_ptr ctx(ggml_init({bytes, nullptr, true}));
    ggml_tensor * tensor = add_node(ctx.get(), node);
    tensor->data = result;

    ggml_cgraph * graph = ggml_new_graph_custom(ctx.get(), most_tensors, false);
    ggml_build_forward_expand(graph, tensor);
    GgmlCpu().compute(graph, shape().threads);
}

void CpuBackend::run(const Operands & operands, int32_t thread, int32_t threads) noexcept {
    if (thread == 0) {
        count_run();
    }
    runner_.run(operands, thread, threads);
}

} // namespace ggml_paged
