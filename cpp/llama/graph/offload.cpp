#include "cpp/llama/graph/offload.h"

#include <ggml-cpp.h>
#include <llama-cparams.h>
#include <llama-graph.h>
#include <llama-model.h>

namespace ggml_paged {
namespace {

// ggml's GPU back ends offload a matmul from this many tokens on, by default.
constexpr int32_t usual_offload_tokens = 32;

bool offloads_matmul(const llm_graph_context & graph, int32_t tokens) {
    const ggml_context_ptr ctx(ggml_init({3 * ggml_tensor_overhead(), nullptr, true}));
    ggml_tensor * matmul =
        ggml_mul_mat(ctx.get(), ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F16, graph.n_embd, graph.n_embd),
                     ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, graph.n_embd, tokens));
    for (int i = 0; i < ggml_backend_sched_get_n_backends(graph.sched); ++i) {
        ggml_backend_dev_t device = ggml_backend_get_device(ggml_backend_sched_get_backend(graph.sched, i));
        if (is_gpu(device) && ggml_backend_dev_offload_op(device, matmul)) {
            return true;
        }
    }
    return false;
}

// GGML_OP_OFFLOAD_MIN_BATCH can change the threshold, so a binary search asks the back ends for it.
int32_t min_tokens_to_offload(const llm_graph_context & graph) {
    int32_t too_few = 0;
    auto enough = static_cast<int32_t>(graph.cparams.n_ubatch);
    if (!offloads_matmul(graph, enough)) {
        return INT32_MAX;
    }
    while (enough - too_few > 1) {
        const int32_t middle = too_few + (enough - too_few) / 2;
        (offloads_matmul(graph, middle) ? enough : too_few) = middle;
    }
    return enough;
}

} // namespace

bool is_gpu(ggml_backend_dev_t device) {
    return device != nullptr && ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU &&
           ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

// If the weights are on a GPU, stock copies the KV there for every batch. For small batches the op is faster, because
// it reads the KV in place.
int32_t min_offloaded_tokens(const llm_graph_context & graph, const llama_model & model, int layer) {
    if (!is_gpu(ggml_backend_get_device(ggml_backend_sched_get_backend(graph.sched, 0))) ||
        static_cast<size_t>(layer) >= model.layers.size()) {
        return INT32_MAX;
    }
    const ggml_tensor * weights = model.layers[layer].wo;
    ggml_backend_buffer_t buffer = weights != nullptr ? weights->buffer : nullptr;
    const bool is_in_host = buffer != nullptr ? ggml_backend_buffer_is_host(buffer) : !is_gpu(model.dev_layer(layer));
    if (is_in_host) {
        return graph.cparams.op_offload ? min_tokens_to_offload(graph) : INT32_MAX;
    }
    if (buffer != nullptr && !is_gpu(ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer)))) {
        return INT32_MAX; // The weights are repacked for the CPU.
    }
    const int32_t tokens = min_tokens_to_offload(graph);
    return tokens < INT32_MAX ? tokens : usual_offload_tokens;
}

// The probe fails if it finds a node away from its layer's device. Its graph is never computed, so pinning a node to a
// GPU that cannot compute it is safe.
void require_cell_lists_on_gpu(const llm_graph_context & graph) {
    constexpr int cell_lists = 5; // the index among the sources of FLASH_ATTN_EXT
    ggml_backend_t gpu = ggml_backend_sched_get_backend(graph.sched, 0);
    for (int i = 0; i < ggml_graph_n_nodes(graph.gf); ++i) {
        ggml_tensor * node = ggml_graph_node(graph.gf, i);
        if (node->op == GGML_OP_FLASH_ATTN_EXT && node->src[cell_lists] != nullptr &&
            !ggml_backend_supports_op(gpu, node)) {
            ggml_backend_sched_set_tensor_backend(graph.sched, node, gpu);
        }
    }
}

} // namespace ggml_paged
