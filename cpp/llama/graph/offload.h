// Finds the batches in which stock's attention would run on a GPU although the layer's KV cache is on the CPU. ggml's
// scheduler moves the matmuls of a large batch to a GPU, and attention goes with the matmul that follows it.
#pragma once

#include <ggml-backend.h>

struct llama_model;
struct llm_graph_context;

namespace ggml_paged {

bool is_gpu(ggml_backend_dev_t device);

// Returns the fewest tokens of a batch in which the layer's attention is better left to stock on a GPU, or INT32_MAX.
int32_t min_offloaded_tokens(const llm_graph_context & graph, const llama_model & model, int layer);

// llama.cpp probes whether flash attention can take lists of cells, but only on the device that holds a layer's
// weights. If the CPU can and the GPU cannot, large batches would attend on the CPU. Call this on the probe's graph, to
// make the probe fail unless the GPU can too.
void require_cell_lists_on_gpu(const llm_graph_context & graph);

} // namespace ggml_paged
