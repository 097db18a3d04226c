// Drives the scheduler from a runtime of one's own, whose model has an attention layer and a recurrent layer. The
// attention layer's KV is shared by blocks, and the recurrent state through snapshots.
//
// The model is made up: a token's KV is the token itself, and the recurrent state is a hash of the tokens so far.
#include "ggml_paged/scheduler.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCKS = 32, BLOCK_SIZE = 16, SEQUENCES = 4, PROMPT = 100, NEW_TOKENS = 4 };

struct runtime {
    struct ggml_paged_cache * cache;
    int32_t kv[BLOCKS][BLOCK_SIZE];
    uint32_t state[SEQUENCES];
};

// A snapshot holds what a sequence's whole blocks do not: the recurrent state, and the KV of a partly full last block.
struct snapshot {
    uint32_t state;
    int32_t last_block[BLOCK_SIZE];
};

static void require(enum ggml_paged_status status) {
    if (status != GGML_PAGED_OK) {
        fprintf(stderr, "%s\n", ggml_paged_last_error());
        exit(1);
    }
}

// Returns the KV of the sequence's token at `position`.
static int32_t * kv_at(struct runtime * runtime, int32_t sequence, int32_t position) {
    const int32_t * blocks = NULL;
    int32_t count = 0;
    require(ggml_paged_cache_table(runtime->cache, sequence, &blocks, &count));
    return &runtime->kv[blocks[position / BLOCK_SIZE]][position % BLOCK_SIZE];
}

static int32_t length_of(const struct runtime * runtime, int32_t sequence) {
    int32_t length = 0;
    require(ggml_paged_cache_length(runtime->cache, sequence, &length));
    return length;
}

static bool read_snapshot(void * user, int32_t sequence, void * to) {
    struct runtime * runtime = user;
    struct snapshot snapshot = {runtime->state[sequence], {0}};
    const int32_t length = length_of(runtime, sequence);
    for (int32_t position = length - length % BLOCK_SIZE; position < length; ++position) {
        snapshot.last_block[position % BLOCK_SIZE] = *kv_at(runtime, sequence, position);
    }
    memcpy(to, &snapshot, sizeof(snapshot));
    return true;
}

static bool write_snapshot(void * user, int32_t sequence, const void * from) {
    struct runtime * runtime = user;
    struct snapshot snapshot;
    memcpy(&snapshot, from, sizeof(snapshot));
    runtime->state[sequence] = snapshot.state;
    const int32_t length = length_of(runtime, sequence);
    for (int32_t position = length - length % BLOCK_SIZE; position < length; ++position) {
        *kv_at(runtime, sequence, position) = snapshot.last_block[position % BLOCK_SIZE];
    }
    return true;
}

// Computes a chunk, and returns the next token, which depends on the state and on all the KV.
static int32_t compute(struct runtime * runtime, const struct ggml_paged_chunk * chunk) {
    struct ggml_paged_copy copy;
    require(ggml_paged_cache_append(runtime->cache, chunk->sequence, chunk->length, NULL, &copy));
    memmove(runtime->kv[copy.to_block], runtime->kv[copy.from_block], copy.tokens * sizeof(int32_t));

    uint32_t state = chunk->position > 0 ? runtime->state[chunk->sequence] : 0;
    for (int32_t i = 0; i < chunk->length; ++i) {
        *kv_at(runtime, chunk->sequence, chunk->position + i) = chunk->tokens[i];
        state = 31 * state + (uint32_t)chunk->tokens[i];
    }
    runtime->state[chunk->sequence] = state;
    for (int32_t position = 0; position < chunk->position + chunk->length; ++position) {
        state += (uint32_t)(position * *kv_at(runtime, chunk->sequence, position));
    }
    return (int32_t)(state % 1000);
}

// Runs one request to its end, and prints its answer.
static void answer(struct runtime * runtime, struct ggml_paged_scheduler * scheduler, const int32_t * prompt,
                   bool share) {
    struct ggml_paged_request request;
    ggml_paged_request_defaults(&request, sizeof(request));
    request.prompt = prompt;
    request.prompt_length = PROMPT;
    request.max_tokens = NEW_TOKENS;
    request.share = share;
    int64_t id = 0;
    require(ggml_paged_scheduler_submit(scheduler, &request, &id));

    struct ggml_paged_result result;
    for (bool found = false; !found;) {
        int32_t chunks = 0;
        int32_t sampled[SEQUENCES];
        int32_t count = 0;
        require(ggml_paged_scheduler_next_step(scheduler, &chunks));
        for (int32_t i = 0; i < chunks; ++i) {
            struct ggml_paged_chunk chunk;
            require(ggml_paged_scheduler_get_chunk(scheduler, i, &chunk, sizeof(chunk)));
            sampled[count] = compute(runtime, &chunk);
            count += chunk.samples ? 1 : 0;
        }
        require(ggml_paged_scheduler_commit(scheduler, sampled, count));
        require(ggml_paged_scheduler_take_result(scheduler, &result, sizeof(result), &found));
    }
    printf("%d tokens reused:", result.cached_tokens);
    for (int32_t i = 0; i < result.length; ++i) {
        printf(" %d", result.tokens[i]);
    }
    putchar('\n');
}

int main(void) {
    static struct runtime runtime;
    struct ggml_paged_cache_params cache_params;
    ggml_paged_cache_defaults(&cache_params, sizeof(cache_params));
    cache_params.blocks = BLOCKS;
    cache_params.block_size = BLOCK_SIZE;
    require(ggml_paged_cache_create(&cache_params, &runtime.cache));

    struct ggml_paged_snapshot_params snapshot_params;
    ggml_paged_snapshot_defaults(&snapshot_params, sizeof(snapshot_params));
    snapshot_params.snapshot_bytes = sizeof(struct snapshot);
    snapshot_params.read = read_snapshot;
    snapshot_params.write = write_snapshot;
    snapshot_params.user = &runtime;
    require(ggml_paged_cache_set_snapshots(runtime.cache, &snapshot_params));

    struct ggml_paged_scheduler_params scheduler_params;
    ggml_paged_scheduler_defaults(&scheduler_params, sizeof(scheduler_params));
    scheduler_params.max_sequences = SEQUENCES;
    struct ggml_paged_scheduler * scheduler = NULL;
    require(ggml_paged_scheduler_create(runtime.cache, &scheduler_params, &scheduler));

    int32_t prompt[PROMPT];
    for (int32_t i = 0; i < PROMPT; ++i) {
        prompt[i] = i;
    }
    answer(&runtime, scheduler, prompt, true);
    prompt[PROMPT - 1] = 7; // The next prompt differs in its last token. It is answered with reuse, and then without.
    answer(&runtime, scheduler, prompt, true);
    answer(&runtime, scheduler, prompt, false);

    ggml_paged_scheduler_free(scheduler);
    ggml_paged_cache_free(runtime.cache);
    return 0;
}
