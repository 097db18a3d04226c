#include "cpp/matmul/lora.h"

#include "cpp/matmul/float_matmul.h"

#include <ggml-backend.h>

#include <algorithm>
#include <cstring>

namespace ggml_paged {
namespace {

// The product with B is computed in tiles of this size, which stay in the L1 cache until they are added to the result.
constexpr int64_t max_block_rows = 12;
constexpr int64_t lora_tile_columns = 256;

// Threads share out the rows of A in multiples of this, which is the width of the float kernel's tile.
constexpr int64_t rank_step = 4;

float * float_row(const ggml_tensor & tensor, int64_t row) {
    return static_cast<float *>(tensor.data) + row * tensor.ne[0];
}

// Describes a matmul with the rows of `matrix` from `first_row` on. The caller sets what remains.
FloatMatmul matmul_with(const ggml_tensor & matrix, int64_t expert, int64_t first_row, int64_t rows) {
    FloatMatmul matmul{};
    matmul.weights = static_cast<const char *>(matrix.data) + expert * matrix.nb[2] + first_row * matrix.nb[1];
    matmul.weight_stride = matrix.nb[1];
    matmul.weight_type = matrix.type;
    matmul.dim = static_cast<int32_t>(matrix.ne[0]);
    matmul.last = rows;
    return matmul;
}

} // namespace

bool LoraMatmul::can_read(const ggml_tensor & matrix) {
    return is_float(matrix) && ggml_backend_buffer_is_host(matrix.buffer);
}

LoraMatmul::LoraMatmul(std::vector<LoraWeights> adapters, const std::vector<LoraSegment> & segments)
    : adapters_(std::move(adapters)), offsets_(1), segments_(segments) {
    for (const LoraWeights & adapter : adapters_) {
        offsets_.push_back(offsets_.back() + (adapter.b != nullptr ? adapter.b->ne[0] : 0));
    }
}

// The node has a row of `width` floats for each row of `result`.
template <void (LoraMatmul::*compute)(ggml_tensor &, int, int) const>
ggml_tensor * LoraMatmul::add_node(ggml_context * ctx, int64_t width, const ggml_tensor & result,
                                   std::vector<ggml_tensor *> sources) {
    const auto run = [](ggml_tensor * node, int thread, int threads, void * self) {
        (static_cast<const LoraMatmul *>(self)->*compute)(*node, thread, threads);
    };
    return ggml_custom_4d(ctx, GGML_TYPE_F32, width, result.ne[1], result.ne[2], result.ne[3], sources.data(),
                          static_cast<int>(sources.size()), run, GGML_N_TASKS_MAX, this);
}

ggml_tensor * LoraMatmul::add_to(ggml_context * ctx, ggml_tensor * result, ggml_tensor * x, ggml_tensor * experts) {
    x = ggml_is_contiguous(x) ? x : ggml_cont(ctx, x);
    ggml_tensor * shrunk = add_node<&LoraMatmul::shrink>(ctx, offsets_.back(), *result, {x, experts});
    return add_node<&LoraMatmul::expand>(ctx, result->ne[0], *result, {result, shrunk, experts});
}

ggml_tensor * LoraMatmul::add_to_embeddings(ggml_context * ctx, ggml_tensor * result, ggml_tensor * tokens) {
    ggml_tensor * shrunk = add_node<&LoraMatmul::look_up>(ctx, offsets_.back(), *result, {tokens});
    return add_node<&LoraMatmul::expand>(ctx, result->ne[0], *result, {result, shrunk});
}

// Calls visit(Block) for all the rows that take an adapter. With experts, a token has a row for each expert that it is
// routed to, and each such row is a Block.
template <typename Visit>
void LoraMatmul::for_each_block(const ggml_tensor & node, const ggml_tensor * experts, const Visit & visit) const {
    for (const LoraSegment & segment : segments_) {
        const LoraWeights & weights = adapters_[segment.adapter];
        if (weights.b == nullptr) {
            continue;
        }
        const auto rank = static_cast<float>(weights.b->ne[0]);
        const float scale = weights.alpha != 0 ? segment.scale * weights.alpha / rank : segment.scale;
        const int64_t end = segment.first_token + segment.tokens;
        if (experts == nullptr) {
            for (int64_t row = segment.first_token; row < end; row += max_block_rows) {
                visit(Block{segment.adapter, scale, 0, row, std::min(max_block_rows, end - row)});
            }
            continue;
        }
        for (int64_t row = segment.first_token * node.ne[1]; row < end * node.ne[1]; ++row) {
            const size_t offset = row % node.ne[1] * experts->nb[0] + row / node.ne[1] * experts->nb[1];
            const int32_t expert =
                *reinterpret_cast<const int32_t *>(static_cast<const char *>(experts->data) + offset);
            if (expert >= 0 && expert < weights.b->ne[2]) {
                visit(Block{segment.adapter, scale, expert, row, 1});
            }
        }
    }
}

float * LoraMatmul::shrunk_row(const ggml_tensor & shrunk, const Block & block) const {
    return float_row(shrunk, block.first_row) + offsets_[block.adapter];
}

// The threads share out the rows of A, not the tokens, so that even a single token keeps them all busy.
void LoraMatmul::shrink(ggml_tensor & node, int thread, int threads) const {
    const ggml_tensor & x = *node.src[0];
    const ggml_tensor * experts = node.src[1];
    int64_t steps = 0;
    for_each_block(node, experts, [&](const Block & block) { steps += ceil_div(rank_of(block), rank_step); });
    const int64_t own_first = steps * thread / threads * rank_step;
    const int64_t own_end = steps * (thread + 1) / threads * rank_step;

    int64_t before = 0;
    for_each_block(node, experts, [&](const Block & block) {
        const int64_t first = std::max<int64_t>(own_first - before, 0);
        const int64_t end = std::min(own_end - before, rank_of(block));
        before += round_up(rank_of(block), rank_step);
        if (first >= end) {
            return;
        }
        FloatMatmul matmul = matmul_with(*adapters_[block.adapter].a, block.expert, first, end - first);
        // All of a token's experts may read the same row of x.
        matmul.x = float_row(x, block.first_row / (node.ne[1] / x.ne[1]));
        matmul.x_stride = x.ne[0];
        matmul.rows = block.rows;
        matmul.result = shrunk_row(node, block) + first;
        matmul.result_stride = node.ne[0];
        compute_float_matmul(matmul);
    });
}

// For the embeddings, A x is the row of A that the token's id selects. One thread copies those rows.
void LoraMatmul::look_up(ggml_tensor & node, int thread, int /*threads*/) const {
    if (thread > 0) {
        return;
    }
    const auto * tokens = static_cast<const int32_t *>(node.src[0]->data);
    for_each_block(node, nullptr, [&](const Block & block) {
        const ggml_tensor & a = *adapters_[block.adapter].a;
        for (int64_t i = 0; i < block.rows; ++i) {
            const char * from = static_cast<const char *>(a.data) + tokens[block.first_row + i] * a.nb[1];
            float * to = shrunk_row(node, block) + i * node.ne[0];
            if (a.type == GGML_TYPE_F32) {
                std::memcpy(to, from, a.nb[1]);
            } else {
                ggml_get_type_traits(a.type)->to_float(from, to, a.ne[0]);
            }
        }
    });
}

// Each thread takes some columns of every row. The product is scaled and then added, in two roundings as in stock's
// graph, so that exact mode gives the same bits when an adapter is set for the whole context.
void LoraMatmul::expand(ggml_tensor & node, int thread, int threads) const {
    const ggml_tensor & shrunk = *node.src[1];
    const int64_t first = first_column_of(node, thread, threads);
    const int64_t end = first_column_of(node, thread + 1, threads);
    for (int64_t row = 0; row < ggml_nrows(&node); ++row) {
        std::copy_n(float_row(*node.src[0], row) + first, end - first, float_row(node, row) + first);
    }
    float tile[max_block_rows][lora_tile_columns];
    for_each_block(node, node.src[2], [&](const Block & block) {
        for (int64_t column = first; column < end; column += lora_tile_columns) {
            const int64_t width = std::min(lora_tile_columns, end - column);
            FloatMatmul matmul = matmul_with(*adapters_[block.adapter].b, block.expert, column, width);
            matmul.x = shrunk_row(shrunk, block);
            matmul.x_stride = shrunk.ne[0];
            matmul.rows = block.rows;
            matmul.result = tile[0];
            matmul.result_stride = lora_tile_columns;
            compute_float_matmul(matmul);
            for (int64_t i = 0; i < block.rows; ++i) {
                float * result = float_row(node, block.first_row + i) + column;
                std::transform(tile[i], tile[i] + width, tile[i], [scale = block.scale](float x) { return x * scale; });
                std::transform(tile[i], tile[i] + width, result, result, [](float x, float base) { return base + x; });
            }
        }
    });
}

} // namespace ggml_paged
