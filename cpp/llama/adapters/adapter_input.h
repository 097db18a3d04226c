// Defines the graph input that says which of a micro-batch's rows take which adapters.
#pragma once

#include "cpp/llama/adapters/sequence_adapters.h"
#include "cpp/matmul/lora.h"

#include <llama-graph.h>

#include <deque>

namespace ggml_paged {

// The graph has nodes only for the adapters of the micro-batch that it was built for. It can be reused for any scales
// and any order of the tokens.
class AdapterInput : public llm_graph_input_i {
public:
    AdapterInput(SequenceAdapters & sequences, const llama_ubatch & ubatch);

    // These two methods implement hooks::add_adapters and hooks::adapt_embeddings.
    ggml_tensor * add_to(const llm_graph_context & graph, ggml_tensor & weights, ggml_tensor * x, ggml_tensor * experts,
                         ggml_tensor * result);
    ggml_tensor * add_to_embeddings(const llm_graph_context & graph, ggml_tensor & table, ggml_tensor * rows);

    bool can_reuse(const llm_graph_params & graph) override { return adapters_in(graph.ubatch) == adapters_; }
    void set_input(const llama_ubatch * ubatch) override;

private:
    using Segments = std::vector<LoraSegment>;

    std::vector<llama_adapter_lora *> adapters_in(const llama_ubatch & ubatch) const;
    LoraMatmul * matmul_for(ggml_tensor & weights, const Segments * segments);

    template <typename HasRow>
    Segments segments_of(const llama_ubatch & ubatch, const HasRow & has_row) const;

    SequenceAdapters & sequences_;
    std::vector<llama_adapter_lora *> adapters_; // The adapters are sorted by address.
    std::deque<LoraMatmul> matmuls_;

    Segments tokens_;
    Segments outputs_;     // The last layer computes only the tokens that have an output.
    Segments text_tokens_; // Only text tokens read the table of embeddings; an image brings its own embeddings.
};

} // namespace ggml_paged
