// Runs paged attention in a bare ggml graph, for one decode step of two sequences whose blocks lie out of order.
#include "ggml_paged/attention.h"

#include <ggml-cpu.h>

#include <stdio.h>
#include <stdlib.h>

enum { SEQUENCES = 2, BLOCKS = 8, BLOCK_SIZE = 16, MAX_BLOCKS = 3, HEADS = 4, KV_HEADS = 2, DIM = 64 };

static void require(bool holds) {
    if (!holds) {
        fprintf(stderr, "%s\n", ggml_paged_last_error());
        exit(1);
    }
}

int main(void) {
    struct ggml_paged_plan_params params;
    ggml_paged_plan_defaults(&params, sizeof(params));
    params.queries = SEQUENCES;
    params.slots = BLOCKS * BLOCK_SIZE;
    params.heads = HEADS;
    params.kv_heads = KV_HEADS;
    params.k_dim = params.v_dim = DIM;
    struct ggml_paged_plan * plan;
    require(ggml_paged_plan_create(&params, &plan) == GGML_PAGED_OK);

    struct ggml_context * ctx = ggml_init((struct ggml_init_params){.mem_size = 16 << 20});
    struct ggml_tensor * q = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, DIM, HEADS, SEQUENCES);
    struct ggml_tensor * k = ggml_new_tensor_3d(ctx, GGML_TYPE_F16, DIM, KV_HEADS, params.slots);
    struct ggml_tensor * v = ggml_new_tensor_3d(ctx, GGML_TYPE_F16, DIM, KV_HEADS, params.slots);
    struct ggml_tensor * result = ggml_paged_attention(ctx, q, k, v, plan, NULL);
    require(result != NULL);
    struct ggml_cgraph * graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, result);

    // All keys are equal, and each value is its block's number. So a sequence's result is its tokens' mean block
    // number.
    ggml_set_f32(q, 1);
    ggml_set_f32(k, 1);
    for (int i = 0; i < ggml_nelements(v); ++i) {
        const int block = i / (DIM * KV_HEADS * BLOCK_SIZE);
        ggml_set_f32_1d(v, i, (float)block);
    }

    // Each later batch repeats only these steps: set the block tables, and compute the graph.
    const int32_t tables[SEQUENCES][MAX_BLOCKS] = {{5, 2, 7}, {5, 0}};
    const int32_t lengths[SEQUENCES] = {40, 20};
    require(ggml_paged_plan_set_tables(plan, SEQUENCES, tables[0], MAX_BLOCKS, BLOCK_SIZE, lengths, NULL) ==
            GGML_PAGED_OK);
    ggml_graph_compute_with_ctx(ctx, graph, 2);
    for (int sequence = 0; sequence < SEQUENCES; ++sequence) {
        printf("%d: %.2f\n", sequence, ggml_get_f32_nd(result, 0, 0, sequence, 0));
    }

    ggml_free(ctx);
    ggml_paged_plan_free(plan);
    return 0;
}
