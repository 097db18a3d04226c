// A pool of KV blocks and each sequence's table of them. The cache holds no KV itself: it hands out slots, and orders
// the copies that copy-on-write needs.
#ifndef GGML_PAGED_CACHE_H
#define GGML_PAGED_CACHE_H

#include "ggml_paged/common.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_paged_cache;

struct ggml_paged_cache_params {
    size_t size;
    int32_t blocks;     // blocks * block_size is at most 2^28
    int32_t block_size; // tokens; default 16

    // For sliding-window layers, whose tokens see themselves and the `window - 1` before. An append gives back the
    // blocks that its tokens cannot see, and their entries in the table become -1. Default 0: no window.
    int32_t window;

    // Finds published blocks; see prefix.h. A poor one costs time and hits, but gives no wrong hit. NULL: ours.
    uint64_t (*hash)(uint64_t seed, const void * data, size_t bytes);
};

// Copy the first `tokens` slots of one block to another, in every layer, before writing new tokens.
struct ggml_paged_copy {
    int32_t from_block;
    int32_t to_block;
    int32_t tokens; // 0: nothing to copy
};

struct ggml_paged_cache_stats {
    int32_t block_size;
    int32_t total_blocks;
    int32_t used_blocks;
    int32_t cached_blocks; // held for prefix reuse alone, and evicted when no block is free
    int32_t free_blocks;
    int32_t used_slots; // a shared token counts once
    int32_t sequences;
    int64_t swapped_out_bytes; // so far
    int64_t swapped_in_bytes;
    int64_t host_bytes; // held now
    int64_t store_bytes;
    int64_t swap_failures; // each left a warning
};

GGML_PAGED_API void ggml_paged_cache_defaults(struct ggml_paged_cache_params * params, size_t size);

GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_create(const struct ggml_paged_cache_params * params,
                                                              struct ggml_paged_cache ** cache);
GGML_PAGED_API void ggml_paged_cache_free(struct ggml_paged_cache * cache);

// Makes room for `tokens` more tokens. A sequence is any id from 0 up, and exists while it holds a token.
// `slots` [tokens] receives where to write them, and `copy` what to copy first. Either may be NULL, but without `copy`
// a call that needs one fails. Fails with GGML_PAGED_POOL_FULL if too few blocks are free or cached.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_append(struct ggml_paged_cache * cache, int32_t sequence,
                                                              int32_t tokens, int32_t * slots,
                                                              struct ggml_paged_copy * copy);

// Gives `child` the tokens of `parent`. They share the blocks until one of them appends to a shared one.
// Fails with GGML_PAGED_EXISTS if `child` holds tokens.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_fork(struct ggml_paged_cache * cache, int32_t parent,
                                                            int32_t child);

// Keeps the first `length` tokens.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_truncate(struct ggml_paged_cache * cache, int32_t sequence,
                                                                int32_t length);

// Ends the sequence, and frees the blocks that no other holds.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_release(struct ggml_paged_cache * cache, int32_t sequence);

// 0 for a sequence that does not exist.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_length(const struct ggml_paged_cache * cache, int32_t sequence,
                                                              int32_t * length);

// The sequence's block table. `*blocks` is valid until the cache next changes.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_table(const struct ggml_paged_cache * cache, int32_t sequence,
                                                             const int32_t ** blocks, int32_t * count);

GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_get_stats(const struct ggml_paged_cache * cache,
                                                                 struct ggml_paged_cache_stats * stats, size_t size);

// Recounts every reference from the tables. Fails with GGML_PAGED_INTERNAL, naming the first difference.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_check(const struct ggml_paged_cache * cache);

#ifdef __cplusplus
}
#endif

#endif
