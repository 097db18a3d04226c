// Gives each sequence of a context its own LoRA adapters, so that requests with different adapters share a batch.
// llama.cpp itself has one set of adapters for the whole context.
#pragma once

#include "ggml_paged/common.h"

#include <map>
#include <set>
#include <string>
#include <vector>

struct llama_adapter_lora;
struct llama_context;

namespace ggml_paged {

struct ScaledAdapter {
    llama_adapter_lora * adapter;
    float scale;
};

// Sets the sequence's adapters, which must outlive the context's last batch, and removes those of the whole context.
//
// If the adapters cannot be applied to single sequences, the result is false and the sequence gets none. The caller
// must then set them for the whole context, and leave other sequences out of the batch. The log gives the reason once.
GGML_PAGED_API bool try_set_sequence_adapters(llama_context & context, int32_t sequence,
                                              std::vector<ScaledAdapter> adapters);

// Holds the adapters of each sequence of a PagedContext.
class SequenceAdapters {
public:
    const std::vector<ScaledAdapter> & of(int32_t sequence) const;
    void set(int32_t sequence, std::vector<ScaledAdapter> adapters);

    bool can_apply(const llama_context & context, const llama_adapter_lora & adapter);

    // Refuses adapters for these weights, because a graph applies them to rows that do not map to tokens. llama.cpp
    // builds graphs of several shapes as it creates the context, so such weights are known before the first batch.
    void exclude(const char * weights);

private:
    std::string why_not_applied(const llama_context & context, const llama_adapter_lora & adapter) const;

    std::vector<std::vector<ScaledAdapter>> by_sequence_;
    std::set<std::string> excluded_;
    std::map<const llama_adapter_lora *, bool> verdicts_;
};

} // namespace ggml_paged
