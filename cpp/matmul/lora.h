// Adds LoRA adapters to a matmul, each over its own tokens alone, as Punica's segmented gather matmul (SGMV) does.
#pragma once

#include <ggml.h>

#include <vector>

namespace ggml_paged {

// Consecutive tokens that take one adapter. A token may be in several segments, which are added in their order.
struct LoraSegment {
    int32_t adapter;
    float scale;
    int64_t first_token;
    int64_t tokens;
};

// An adapter's matrices for one of the model's weights, in llama.cpp's layout, or null if it leaves that weight alone.
struct LoraWeights {
    const ggml_tensor * a = nullptr;
    const ggml_tensor * b = nullptr;
    float alpha = 0;
};

// Makes two nodes for the CPU: "shrink" computes A x, and "expand" adds B times that to the base model's result. Both
// use the kernel of float_matmul.h, so a token's result does not depend on the batch.
class LoraMatmul {
public:
    static bool can_read(const ggml_tensor & matrix);

    // A segment's `adapter` is an index into `adapters`. The segments are read whenever the nodes are computed, so they
    // and this object must outlive the nodes.
    LoraMatmul(std::vector<LoraWeights> adapters, const std::vector<LoraSegment> & segments);

    // Returns `result` plus the adapters' products. `result` is the matmul of the weights and `x`, which has a row for
    // each token. If `experts` is not null, the three tensors have the shapes of ggml_mul_mat_id.
    ggml_tensor * add_to(ggml_context * ctx, ggml_tensor * result, ggml_tensor * x, ggml_tensor * experts);

    // Works as add_to does, for a `result` that holds the embeddings of the token ids in `tokens`.
    ggml_tensor * add_to_embeddings(ggml_context * ctx, ggml_tensor * result, ggml_tensor * tokens);

private:
    // A few consecutive rows that take the same two matrices.
    struct Block {
        int32_t adapter;
        float scale;
        int64_t expert;
        int64_t first_row; // of the result
        int64_t rows;
    };

    template <void (LoraMatmul::*compute)(ggml_tensor &, int, int) const>
    ggml_tensor * add_node(ggml_context * ctx, int64_t width, const ggml_tensor & result,
                           std::vector<ggml_tensor *> sources);

    template <typename Visit>
    void for_each_block(const ggml_tensor & node, const ggml_tensor * experts, const Visit & visit) const;

    void shrink(ggml_tensor & node, int thread, int threads) const;
    void look_up(ggml_tensor & node, int thread, int threads) const;
    void expand(ggml_tensor & node, int thread, int threads) const;

    int64_t rank_of(const Block & block) const { return offsets_[block.adapter + 1] - offsets_[block.adapter]; }
    float * shrunk_row(const ggml_tensor & shrunk, const Block & block) const;

    std::vector<LoraWeights> adapters_;
    std::vector<int64_t> offsets_; // Where each adapter's values start in a row of A x, and then the row's length.
    const std::vector<LoraSegment> & segments_;
};

} // namespace ggml_paged
