// Finds the inputs that we add to a graph, so that its layers can share them.
#pragma once

#include <llama-graph.h>

#include <memory>

namespace ggml_paged {

// The KV cache fills the mask of this name.
constexpr const char * plain_mask_name = "attn_inp_kq_mask";

// Returns the graph's input of type `Input` for which `matches` is true, or null.
template <typename Input, typename Matches>
Input * find_input(const llm_graph_result & graph, const Matches & matches) {
    for (const llm_graph_input_ptr & input : graph.inputs) {
        if (auto * known = dynamic_cast<Input *>(input.get()); known != nullptr && matches(*known)) {
            return known;
        }
    }
    return nullptr;
}

// Returns what find_input would, but creates the input from `arguments` if there is none yet.
template <typename Input, typename Matches, typename... Arguments>
Input & input_for(const llm_graph_context & graph, const Matches & matches, const Arguments &... arguments) {
    if (auto * known = find_input<Input>(*graph.res, matches)) {
        return *known;
    }
    return static_cast<Input &>(*graph.res->add_input(std::make_unique<Input>(arguments...)));
}

} // namespace ggml_paged
