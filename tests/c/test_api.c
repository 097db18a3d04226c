// Tests what only a C caller can do: build the op into a graph, pass NULL, and be compiled against another release.
#include "ggml_paged/attention.h"
#include "ggml_paged/scheduler.h"
#include "tests/c/harness.h"

#include <ggml-cpu.h>

#include <math.h>

enum { QUERIES = 40, CELLS = 2048, HEADS = 6, KV_HEADS = 2, DIM = 40, VALUES = QUERIES * HEADS * DIM };

struct graph {
    struct ggml_context * ctx;
    struct ggml_paged_plan * plan;
    struct ggml_tensor *q, *k, *result;
    struct ggml_cgraph * nodes;
};

static struct ggml_tensor * random_tensor(struct ggml_context * ctx, enum ggml_type type, int heads, int rows) {
    struct ggml_tensor * tensor = ggml_new_tensor_3d(ctx, type, DIM, heads, rows);
    for (int i = 0; i < ggml_nelements(tensor); ++i) {
        ggml_set_f32_1d(tensor, i, 4 * (float)rand() / (float)RAND_MAX - 2);
    }
    return tensor;
}

static struct graph make_graph(const char * kernel, int64_t * counter) {
    struct ggml_paged_plan_params params;
    ggml_paged_plan_defaults(&params, sizeof(params));
    params.queries = QUERIES;
    params.slots = CELLS;
    params.heads = HEADS;
    params.kv_heads = KV_HEADS;
    params.k_dim = params.v_dim = DIM;
    params.threads = 3;
    params.kernel = kernel;
    params.run_counter = counter;

    struct graph graph;
    CHECK_OK(ggml_paged_plan_create(&params, &graph.plan));
    graph.ctx = ggml_init((struct ggml_init_params){16 << 20, NULL, false});
    srand(1);
    graph.q = random_tensor(graph.ctx, GGML_TYPE_F32, HEADS, QUERIES);
    graph.k = random_tensor(graph.ctx, GGML_TYPE_F16, KV_HEADS, CELLS);
    struct ggml_tensor * v = random_tensor(graph.ctx, GGML_TYPE_F16, KV_HEADS, CELLS);
    graph.result = ggml_paged_attention(graph.ctx, graph.q, graph.k, v, graph.plan, NULL);
    CHECK(graph.result != NULL);
    graph.nodes = ggml_new_graph(graph.ctx);
    ggml_build_forward_expand(graph.nodes, graph.result);
    return graph;
}

static void free_graph(struct graph * graph) {
    ggml_free(graph->ctx);
    ggml_paged_plan_free(graph->plan);
}

static const float * compute(struct graph * graph, int threads) {
    CHECK(ggml_graph_compute_with_ctx(graph->ctx, graph->nodes, threads) == GGML_STATUS_SUCCESS);
    return graph->result->data;
}

// Plans two sequences whose queries are interleaved. The first sequence has a hole and a repeated position. The second
// has no key before position 50, so its first query attends to nothing. The last two rows of q are left unused.
static void plan_large_batch(struct graph * graph) {
    const struct ggml_paged_run runs[] = {{900, 5, 0}, {3, 700, 9}, {1000, 1, 708}, {1100, 800, 709}, {2000, 33, 50}};
    int32_t sequences[QUERIES - 2];
    int32_t positions[QUERIES - 2];
    for (int i = 0; i < QUERIES - 2; ++i) {
        sequences[i] = i % 13 == 1;
        positions[i] = sequences[i] ? 48 + i : 1508 - 23 * i;
    }
    CHECK_OK(ggml_paged_plan_set_runs(graph->plan, 2, (int32_t[]){4, 1}, runs, QUERIES - 2, sequences, positions));
}

static void plan_small_batch(struct graph * graph) {
    CHECK_OK(ggml_paged_plan_set_tables(graph->plan, 1, (int32_t[]){9, 4}, 2, 16, (int32_t[]){19}, NULL));
}

TEST(runs_with_holes_match_the_reference) {
    struct graph reference = make_graph("reference", NULL);
    plan_large_batch(&reference);
    const float * expected = compute(&reference, 2);
    for (int kernel = 0; ggml_paged_kernel_name(kernel) != NULL; ++kernel) {
        struct graph graph = make_graph(ggml_paged_kernel_name(kernel), NULL);
        plan_large_batch(&graph);
        const float * actual = compute(&graph, 3);
        for (int i = 0; i < VALUES; ++i) {
            const int row = i / (HEADS * DIM);
            CHECK(fabsf(actual[i] - expected[i]) < 1e-5F);
            CHECK((actual[i] == 0) == (row == 1 || row >= QUERIES - 2));
        }
        free_graph(&graph);
    }
    free_graph(&reference);
}

TEST(a_small_batch_after_a_large_one_equals_a_fresh_run) {
    int64_t runs = 0;
    struct graph used = make_graph(NULL, &runs);
    struct graph fresh = make_graph(NULL, NULL);
    plan_large_batch(&used);
    compute(&used, 3);
    plan_small_batch(&used);
    plan_small_batch(&fresh);
    CHECK(memcmp(compute(&used, 3), compute(&fresh, 3), VALUES * sizeof(float)) == 0);
    CHECK(runs == 2);
    free_graph(&used);
    free_graph(&fresh);
}

TEST(a_plan_gives_the_same_bits_on_fewer_or_more_threads_than_it_expects) {
    struct graph graph = make_graph(NULL, NULL);
    static float first[VALUES];
    plan_large_batch(&graph);
    memcpy(first, compute(&graph, 3), sizeof(first));
    for (int threads = 1; threads <= 5; ++threads) {
        memset(graph.result->data, 0xff, sizeof(first));
        CHECK(memcmp(first, compute(&graph, threads), sizeof(first)) == 0);
    }
    free_graph(&graph);
}

TEST(a_refused_batch_leaves_the_plan_as_it_was) {
    struct graph graph = make_graph(NULL, NULL);
    static float before[VALUES];
    plan_large_batch(&graph);
    memcpy(before, compute(&graph, 2), sizeof(before));

    const int32_t zero = 0;
    const int32_t one = 1;
    CHECK(ggml_paged_plan_set_tables(graph.plan, 1, (int32_t[]){128}, 1, 16, &one, NULL) != GGML_PAGED_OK);
    CHECK_ERROR("block 128, outside the pool of 128 blocks");
    const struct ggml_paged_run outside = {CELLS - 1, 2, 0};
    CHECK(ggml_paged_plan_set_runs(graph.plan, 1, &one, &outside, 1, &zero, &zero) != GGML_PAGED_OK);
    CHECK_ERROR("takes 2 cells from cell 2047");
    const struct ggml_paged_run backwards[] = {{0, 4, 10}, {16, 4, 0}};
    CHECK(ggml_paged_plan_set_runs(graph.plan, 1, (int32_t[]){2}, backwards, 1, &zero, &zero) != GGML_PAGED_OK);
    CHECK_ERROR("position order");
    CHECK(ggml_paged_plan_set_runs(graph.plan, 1, &one, backwards, 1, &one, &zero) != GGML_PAGED_OK);
    CHECK_ERROR("a query's sequence is 1");

    memset(graph.result->data, 0xff, sizeof(before)); // An op that wrote nothing would leave the earlier result.
    CHECK(memcmp(before, compute(&graph, 2), sizeof(before)) == 0);
    free_graph(&graph);
}

TEST(the_op_refuses_what_ggml_would_abort_on) {
    struct graph graph = make_graph(NULL, NULL);
    CHECK(ggml_paged_attention(graph.ctx, graph.k, graph.k, graph.k, graph.plan, NULL) == NULL);
    CHECK_ERROR("q has shape [40, 2, 2048, 1] but the plan expects [40, 6, 40, 1]");
    CHECK(ggml_paged_attention(graph.ctx, graph.q, graph.k, NULL, graph.plan, NULL) == NULL);
    CHECK_ERROR("v is NULL");

    struct ggml_context * small = ggml_init((struct ggml_init_params){1024, NULL, false});
    CHECK(ggml_paged_attention(small, graph.q, graph.k, graph.k, graph.plan, NULL) == NULL);
    CHECK_ERROR("the ggml context has 1024 left");
    ggml_free(small);
    free_graph(&graph);
}

static struct ggml_paged_cache * make_cache(int32_t blocks) {
    struct ggml_paged_cache_params params;
    ggml_paged_cache_defaults(&params, sizeof(params));
    params.blocks = blocks;
    struct ggml_paged_cache * cache = NULL;
    CHECK_OK(ggml_paged_cache_create(&params, &cache));
    return cache;
}

TEST(null_pointers_are_refused) {
    struct ggml_paged_cache * cache = make_cache(4);
    struct ggml_paged_scheduler * scheduler = NULL;
    CHECK_OK(ggml_paged_scheduler_create(cache, NULL, &scheduler));
    int64_t id = 0;
    const enum ggml_paged_status statuses[] = {
        ggml_paged_cache_create(NULL, NULL),
        ggml_paged_cache_append(NULL, 0, 1, NULL, NULL),
        ggml_paged_cache_length(cache, 0, NULL),
        ggml_paged_cache_get_stats(cache, NULL, 4),
        ggml_paged_cache_check(NULL),
        ggml_paged_scheduler_submit(scheduler, NULL, &id),
        ggml_paged_scheduler_next_step(scheduler, NULL),
        ggml_paged_scheduler_take_result(scheduler, NULL, 0, NULL),
        ggml_paged_plan_set_tables(NULL, 0, NULL, 0, 16, NULL, NULL),
        ggml_paged_attention_compute(NULL, NULL, NULL),
    };
    for (size_t i = 0; i < sizeof(statuses) / sizeof(statuses[0]); ++i) {
        CHECK(strcmp(ggml_paged_status_name(statuses[i]), "invalid_argument") == 0);
    }
    ggml_paged_cache_free(cache); // before its scheduler, which is allowed
    ggml_paged_scheduler_free(scheduler);
    ggml_paged_cache_free(NULL);
}

TEST(a_copy_on_write_that_cannot_be_reported_is_refused) {
    struct ggml_paged_cache * cache = make_cache(4);
    CHECK_OK(ggml_paged_cache_append(cache, 0, 20, NULL, NULL));
    CHECK_OK(ggml_paged_cache_fork(cache, 0, 1));
    CHECK(ggml_paged_cache_append(cache, 1, 1, NULL, NULL) == GGML_PAGED_INVALID_ARGUMENT);
    CHECK_ERROR("shares its last block");
    ggml_paged_cache_free(cache);
}

TEST(a_shorter_struct_gets_defaults_and_is_not_overrun) {
    struct ggml_paged_cache_params params;
    params.block_size = -1;
    ggml_paged_cache_defaults(&params, offsetof(struct ggml_paged_cache_params, block_size));
    params.blocks = 3;
    struct ggml_paged_cache * cache = NULL;
    CHECK_OK(ggml_paged_cache_create(&params, &cache));

    struct ggml_paged_cache_stats stats;
    stats.used_blocks = -1;
    CHECK_OK(ggml_paged_cache_get_stats(cache, &stats, offsetof(struct ggml_paged_cache_stats, used_blocks)));
    CHECK(params.block_size == -1 && stats.block_size == 16 && stats.total_blocks == 3 && stats.used_blocks == -1);
    ggml_paged_cache_free(cache);

    params.size = 0;
    CHECK(ggml_paged_cache_create(&params, &cache) == GGML_PAGED_INVALID_ARGUMENT);
    CHECK_ERROR("defaults function");
}
