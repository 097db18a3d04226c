#include "cpp/llama/sparse/indexer_scores.h"

#include "cpp/matmul/tagging.h"
#include "cpp/matmul/tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

namespace ggml_paged {
namespace {

constexpr int64_t keys_in_a_task = 32;
constexpr int64_t max_key_size = 1024;

// Has ggml score `count` keys for one token, on this thread alone.
void score(ggml_paged_cpu_thread thread, const ggml_tensor & node, int64_t token, int64_t first, int64_t count) {
    ggml_tensor queries = *node.src[0];
    queries.data = element_of<void>(queries, 0, 0, token);
    queries.ne[2] = 1;
    ggml_tensor keys = *node.src[1];
    keys.data = element_of<void>(keys, 0, 0, first);
    keys.ne[2] = count;
    ggml_tensor weights = *node.src[2];
    weights.data = element_of<void>(weights, 0, token);
    ggml_tensor mask = *node.src[3];
    mask.data = element_of<void>(mask, first, token);
    ggml_tensor scores = node;
    scores.data = element_of<void>(node, first, token);
    const std::array sources = {&queries, &keys, &weights, &mask};
    std::copy(sources.begin(), sources.end(), scores.src);

    std::array<float, max_key_size> converted_key; // NOLINT(cppcoreguidelines-pro-type-member-init)
    thread.index = 0;
    thread.count = 1;
    thread.compute(&thread, &scores, false, converted_key.data(), sizeof(converted_key));
}

// A sequence's keys may lie in any part of the pool, so the threads take small tasks in turn.
void score_unmasked(const ggml_paged_cpu_thread * thread, const ggml_tensor * node, void * /*data*/) {
    const auto is_masked = [masked = ggml_fp32_to_fp16(-INFINITY)](ggml_fp16_t entry) { return entry == masked; };
    for (int64_t first = thread->index * keys_in_a_task; first < node->ne[0]; first += thread->count * keys_in_a_task) {
        const int64_t count = std::min(keys_in_a_task, node->ne[0] - first);
        for (int64_t token = 0; token < node->ne[1]; ++token) {
            std::fill_n(element_of<float>(*node, first, token), count, -INFINITY);
            const auto * mask = element_of<const ggml_fp16_t>(*node->src[3], first, token);
            const ggml_fp16_t * end = mask;
            for (const ggml_fp16_t * run; (run = std::find_if_not(end, mask + count, is_masked)) != mask + count;) {
                end = std::find_if(run, mask + count, is_masked);
                score(*thread, *node, token, first + (run - mask), end - run);
            }
        }
    }
}

} // namespace

// The op is found by name, because an older tree lacks its enumerator.
void skip_masked_keys(ggml_cgraph & graph) {
    for (int i = 0; i < ggml_graph_n_nodes(&graph); ++i) {
        ggml_tensor & node = *ggml_graph_node(&graph, i);
        if (ggml_op_name(node.op) == std::string_view("LIGHTNING_INDEXER") && node.ne[3] == 1 &&
            node.src[1]->ne[0] <= max_key_size && node.src[3]->type == GGML_TYPE_F16) {
            write_tag(node, {score_unmasked, nullptr});
        }
    }
}

} // namespace ggml_paged
