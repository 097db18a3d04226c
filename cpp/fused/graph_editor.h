// Replaces nodes of a graph that is built but not yet allocated.
//
// ggml's allocator reuses one graph's placement for the next graph of that size. So whether an edit is made may depend
// on the model and the context, but not on the batch.
#pragma once

#include "cpp/matmul/tagging.h"
#include "cpp/matmul/tensors.h"

#include <ggml.h>

#include <initializer_list>
#include <unordered_map>
#include <vector>

namespace ggml_paged {

class GraphEditor {
public:
    using Nodes = std::vector<ggml_tensor *>;

    explicit GraphEditor(ggml_cgraph & graph);

    const Nodes & nodes() const { return nodes_; }

    // Returns the nodes that have the tensor as a source.
    const Nodes & users(const ggml_tensor * tensor) const;

    // Returns the only node that has the tensor as a source, or null if there are more, or if it is an output.
    ggml_tensor * only_user(const ggml_tensor * tensor) const;

    // Returns the nodes strictly between two others that read or write `memory`. Views do neither.
    Nodes uses_between(const ggml_tensor * memory, const ggml_tensor * first, const ggml_tensor * last) const;

    // Turns the node into a custom op, which `compute` runs on all threads. It keeps its shape, users and place in the
    // graph. Nodes that only it needed are erased. There are at most 8 sources, and any but the first may be null.
    void replace(ggml_tensor & node, std::initializer_list<ggml_tensor *> sources, ggml_custom_op_t compute,
                 void * data);

    // Makes a node that has no users do nothing and take no memory, and likewise the nodes that only it needed.
    void erase(ggml_tensor & node);

private:
    void release(const ggml_tensor & user, ggml_tensor * source);

    Nodes nodes_;
    std::unordered_map<const ggml_tensor *, size_t> places_;
    std::unordered_map<const ggml_tensor *, Nodes> users_;
};

inline bool is_op(const ggml_tensor * node, ggml_op op) {
    return node != nullptr && node->op == op;
}

inline bool is_silu(const ggml_tensor * node) {
    return is_op(node, GGML_OP_UNARY) && ggml_get_unary_op(node) == GGML_UNARY_OP_SILU;
}

} // namespace ggml_paged
