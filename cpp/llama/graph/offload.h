// Tells whether stock's attention would run on a GPU although the layer's KV cache is on the CPU. ggml's scheduler puts
// it where the matmul after it is, and moves the matmuls of a large batch to a GPU.
#pragma once

#include <cstdint>

struct llama_model;
struct llm_graph_context;

namespace ggml_paged {

// Returns the fewest tokens of a batch in which the layer's attention is better left to stock on a GPU, or INT32_MAX.
int32_t min_offloaded_tokens(const llm_graph_context & graph, const llama_model & model, int layer);

// llama.cpp tries attention over lists of cells where each layer's weights are. If only the CPU has it, large batches
// would then attend on the CPU. Call this on a trial graph, to make the trial fail unless the GPU has it too.
void require_cell_lists_on_gpu(const llm_graph_context & graph);

} // namespace ggml_paged
