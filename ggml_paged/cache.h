// The KV cache manager: a pool of blocks, and a block table for each sequence. The cache holds no KV itself. It chooses
// the cells for new tokens, and tells the caller which copies to make for copy-on-write.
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

    // In a sliding-window layer, a token attends to itself and the `window - 1` tokens before it. An append releases
    // the blocks that lie before its tokens' windows, and their table entries become -1. The default, 0, is no window.
    int32_t window;

    // The prefix cache finds blocks by this hash; see prefix.h. A poor hash costs time and hits, but never gives a
    // wrong hit. NULL selects the built-in hash.
    uint64_t (*hash)(uint64_t seed, const void * data, size_t bytes);
};

// This describes a copy-on-write. Before writing the new tokens, the caller must copy the first `tokens` cells of
// `from_block` to `to_block`, in every layer.
struct ggml_paged_copy {
    int32_t from_block;
    int32_t to_block;
    int32_t tokens; // 0 if there is nothing to copy
};

struct ggml_paged_cache_stats {
    int32_t block_size;
    int32_t total_blocks;
    int32_t used_blocks;
    int32_t cached_blocks; // blocks that only the prefix cache holds; they are evicted when no block is free
    int32_t free_blocks;
    int32_t used_slots; // cells that hold a token; a shared cell counts once
    int32_t sequences;
    int64_t swapped_out_bytes; // a running total, as is swapped_in_bytes
    int64_t swapped_in_bytes;
    int64_t host_bytes; // the bytes held now, as is store_bytes
    int64_t store_bytes;
    int64_t swap_failures; // failed copies and store operations; see ggml_paged_cache_take_warning
    int64_t snapshots;     // those in host memory now; see ggml_paged_cache_set_snapshots
    int64_t snapshot_bytes;
};

GGML_PAGED_API void ggml_paged_cache_defaults(struct ggml_paged_cache_params * params, size_t size);

GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_create(const struct ggml_paged_cache_params * params,
                                                              struct ggml_paged_cache ** cache);
GGML_PAGED_API void ggml_paged_cache_free(struct ggml_paged_cache * cache);

// Allocates cells for `tokens` more tokens, evicting cached blocks if need be. A sequence is any id from 0 up, and
// exists while it holds a token. `slots` [tokens] receives the cells to write to, and `copy` what to copy first. Either
// may be NULL, but a call that needs a copy fails without `copy`.
// Fails with GGML_PAGED_POOL_FULL if too few blocks are free or cached.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_append(struct ggml_paged_cache * cache, int32_t sequence,
                                                              int32_t tokens, int32_t * slots,
                                                              struct ggml_paged_copy * copy);

// Gives `child` the tokens of `parent`. The two share each block until either sequence appends to it.
// Fails with GGML_PAGED_EXISTS if `child` holds tokens.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_fork(struct ggml_paged_cache * cache, int32_t parent,
                                                            int32_t child);

// Keeps the sequence's first `length` tokens, and releases the rest.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_truncate(struct ggml_paged_cache * cache, int32_t sequence,
                                                                int32_t length);

// Ends the sequence, and frees the blocks that no other sequence holds. Published blocks become cached.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_release(struct ggml_paged_cache * cache, int32_t sequence);

// Gives the sequence's number of tokens, which is 0 if the sequence does not exist.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_length(const struct ggml_paged_cache * cache, int32_t sequence,
                                                              int32_t * length);

// Gives the sequence's block table. `*blocks` is valid until the cache next changes.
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
