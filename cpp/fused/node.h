// What the fused ops share: the data of their nodes, and helpers for the functions that compute them.
#pragma once

#include "cpp/fused/draft_journal.h"
#include "cpp/fused/graph_editor.h"
#include "cpp/fused/kernel.h"

#include <algorithm>

namespace ggml_paged {

// Each fused node of one kind points to the same FusedOp, which must outlive it.
struct FusedOp {
    const FusedKernels * kernels = nullptr;
    DraftJournal * journal = nullptr; // Only the recurrent ops have one, and not in a trial or a replay.
    int64_t runs = 0;
    bool is_used = false;

    // Returns the data for a new node of this kind.
    void * use() {
        is_used = true;
        return this;
    }

    // Returns the kernels for one thread's call of a node's function, and counts the node once.
    static const FusedKernels & start(void * op, int thread) {
        if (thread == 0) {
            ++static_cast<FusedOp *>(op)->runs;
        }
        return *static_cast<FusedOp *>(op)->kernels;
    }

    // Returns how many of the last tokens of a node's one sequence are drafts, which must leave the state alone. On one
    // thread, it records them and calls finish(entry).
    template <typename Finish>
    static int64_t record_drafts(void * op, int thread, const RecurrentOp & kind, const ggml_tensor & node,
                                 const Finish & finish) {
        DraftJournal * journal = static_cast<FusedOp *>(op)->journal;
        const auto [source, dimension] = kind.inputs[0];
        const int64_t * shape = node.src[source]->ne;
        const int64_t drafts =
            journal != nullptr ? journal->drafts_among(shape[dimension], shape[std::max(dimension + 1, 2)]) : 0;
        if (DraftJournal::Entry * entry = drafts > 0 && thread == 0 ? journal->record(kind, node) : nullptr) {
            finish(*entry);
        }
        return drafts;
    }
};

// True if the node is a GATED_DELTA_NET, or an SSM_SCAN, whose shapes our kernel can compute.
bool is_delta_net(const ggml_tensor & node);
bool is_scan(const ggml_tensor & node);

// True if this ggml's op computes what our kernel does, in a small trial that has the options of `node`.
bool delta_net_agrees_with_ggml(const ggml_tensor & node, const FusedKernels & kernels);
bool scan_agrees_with_ggml(const ggml_tensor & node, const FusedKernels & kernels);

// Each of these fuses its op if `node` is the one that it names, and stands in a graph as llama.cpp builds it.

// A GATED_DELTA_NET, with the gather of its state before it and the copy after it. It returns true if it fused them.
bool fuse_delta_net(GraphEditor & graph, ggml_tensor & node, FusedOp & op);

// An SSM_SCAN, with the copy of its new states.
void fuse_scan(GraphEditor & graph, ggml_tensor & node, FusedOp & op);

// The norms of a fused delta net's queries, keys and result.
void fuse_norms_around(GraphEditor & graph, ggml_tensor & delta_net, FusedOp & op);

// An SSM_CONV, with the CONCAT of its state and inputs, the store of the new state, any bias, and SiLU.
void fuse_convolution(GraphEditor & graph, ggml_tensor & node, FusedOp & op);

// The MUL of the experts' results by their weights, and the ADDs that sum them.
void fuse_expert_sum(GraphEditor & graph, ggml_tensor & node, FusedOp & op);

// A node's own parameters lie at the end of its op_params, which a custom op leaves unused.
template <typename Params>
void set_params(ggml_tensor & node, const Params & params) {
    static_assert(sizeof(params) <= GGML_MAX_OP_PARAMS / 2);
    set_op_param(node, GGML_MAX_OP_PARAMS / 2, params);
}

template <typename Params>
Params params_of(const ggml_tensor & node) {
    return op_param<Params>(node, GGML_MAX_OP_PARAMS / 2);
}

inline float * floats_at(const ggml_tensor & tensor, int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) {
    return element_of<float>(tensor, i0, i1, i2, i3);
}

// True if the tensor's values outlast the graph, as a model's weights do.
inline bool is_weight(const ggml_tensor * tensor) {
    return memory_of(tensor)->op == GGML_OP_NONE && memory_of(tensor)->buffer != nullptr;
}

inline size_t stride_of(const ggml_tensor & tensor, int dimension) {
    return tensor.nb[dimension] / sizeof(float);
}

// Calls visit(task) for a thread's equal share of `count` tasks.
template <typename Visit>
void for_share(int64_t count, int thread, int threads, const Visit & visit) {
    for (int64_t task = count * thread / threads, end = count * (thread + 1) / threads; task < end; ++task) {
        visit(task);
    }
}

} // namespace ggml_paged
