// The tests preload this library to show that their comparisons can fail. It intercepts llama.cpp's calls to the op,
// and makes one block table entry wrong: the last sequence's first block becomes the first sequence's.
#define _GNU_SOURCE
#include "ggml_paged/attention.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_SIZE = 16 };

// A program that links this library may turn the fault off.
bool wrong_block_enabled = true;

typedef enum ggml_paged_status (*set_runs)(struct ggml_paged_plan *, int32_t, const int32_t *,
                                           const struct ggml_paged_run *, int32_t, const int32_t *, const int32_t *);

enum ggml_paged_status ggml_paged_plan_set_runs(struct ggml_paged_plan * plan, int32_t sequences,
                                                const int32_t * run_counts, const struct ggml_paged_run * runs,
                                                int32_t queries, const int32_t * query_sequences,
                                                const int32_t * query_positions) {
    set_runs real;
    void * symbol = dlsym(RTLD_NEXT, "ggml_paged_plan_set_runs");
    memcpy(&real, &symbol, sizeof(real));

    int32_t before = 0;
    for (int32_t i = 0; i + 1 < sequences; ++i) {
        before += run_counts[i];
    }
    if (!wrong_block_enabled || sequences < 2 || run_counts[0] == 0 || run_counts[sequences - 1] == 0 ||
        runs[0].length < BLOCK_SIZE || runs[before].length < BLOCK_SIZE) {
        return real(plan, sequences, run_counts, runs, queries, query_sequences, query_positions);
    }

    // If the last sequence's first run spans several blocks, that run is split in two.
    const int32_t added = runs[before].length > BLOCK_SIZE ? 1 : 0;
    const int32_t after = run_counts[sequences - 1];
    struct ggml_paged_run * wrong = malloc((before + added + after) * sizeof(*wrong));
    int32_t * counts = malloc(sequences * sizeof(*counts));
    memcpy(wrong, runs, before * sizeof(*wrong));
    memcpy(wrong + before + added, runs + before, after * sizeof(*wrong));
    memcpy(counts, run_counts, sequences * sizeof(*counts));
    wrong[before + added].slot += BLOCK_SIZE;
    wrong[before + added].position += BLOCK_SIZE;
    wrong[before + added].length -= BLOCK_SIZE;
    wrong[before] = (struct ggml_paged_run){runs[0].slot, BLOCK_SIZE, runs[before].position};
    counts[sequences - 1] += added;

    const enum ggml_paged_status status =
        real(plan, sequences, counts, wrong, queries, query_sequences, query_positions);
    free(counts);
    free(wrong);
    return status;
}
