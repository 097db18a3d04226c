// Prefix caching, and swapping to the tiers below the pool: host memory, and a store on disk that outlives the process.
// Whole blocks and snapshots are shared, and every hit is confirmed by comparing the tokens. A scheduler publishes and
// attaches prefixes by itself.
#ifndef GGML_PAGED_PREFIX_H
#define GGML_PAGED_PREFIX_H

#include "ggml_paged/cache.h"

#ifdef __cplusplus
extern "C" {
#endif

// An input is something other than text, such as an image. The tokens from `position` on are its placeholders.
struct ggml_paged_input {
    int32_t position;
    uint8_t digest[32]; // a hash of the input's content, such as SHA-256
};

struct ggml_paged_prefix {
    size_t size;
    const int32_t * tokens;
    int32_t length;
    int32_t input_count;
    const struct ggml_paged_input * inputs; // sorted by position

    // Prefixes are shared only within a scope. The scope, of up to 64 KiB, must name everything else that the KV
    // depends on (adapters and their scales, a control vector), and any salt that keeps users apart.
    const char * scope;
    size_t scope_bytes;
};

GGML_PAGED_API void ggml_paged_prefix_defaults(struct ggml_paged_prefix * prefix, size_t size);

// Shares the whole blocks of the sequence's first tokens, which `prefix` lists. Call it only once their KV is written.
// A published block that no sequence holds stays cached until it is evicted.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_publish(struct ggml_paged_cache * cache, int32_t sequence,
                                                               const struct ggml_paged_prefix * prefix);

// Gives the longest part of `prefix` after which a sequence could resume in every one of the caches, such as a cache
// for full-attention layers and a cache for sliding-window layers. The match leaves out at least the last token, whose
// logits are needed. The call changes nothing.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_match(struct ggml_paged_cache * const * caches, int32_t count,
                                                             const struct ggml_paged_prefix * prefix, int32_t * length);

// Starts a new sequence with as much of `prefix` as the cache has, and gives that number of tokens. The number may be
// less than ggml_paged_cache_match gave, if a block cannot be swapped in.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_attach(struct ggml_paged_cache * cache, int32_t sequence,
                                                              const struct ggml_paged_prefix * prefix,
                                                              int32_t * length);

struct ggml_paged_swap_params {
    size_t size;
    size_t block_bytes; // the size of one block's KV, over all layers

    // `read` copies a block out of the pool, and `write` copies a block into it. Each returns true once the copy is
    // complete, or false if it failed. They run inside calls that take or evict blocks, so they must not use the cache.
    bool (*read)(void * user, int32_t block, void * to);
    bool (*write)(void * user, int32_t block, const void * from);
    void * user;

    int64_t host_bytes;      // the limit for blocks in host memory; default 0
    const char * store_path; // a folder, which is made if need be; default NULL: nothing goes to disk
    int64_t store_bytes;     // the limit for the store, up to 16 TiB; default 8 GiB
    const char * model_id;   // labels stored blocks; must differ whenever the weights or the KV type do

    // A scheduler measures how long swapping and recomputing take, and by default swaps only to a tier that is the
    // faster of the two. True makes the cache always swap.
    bool always;
};

GGML_PAGED_API void ggml_paged_swap_defaults(struct ggml_paged_swap_params * params, size_t size);

// From now on, evicted blocks are swapped out to host memory, and from there to the store. NULL turns swapping off.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_set_swap(struct ggml_paged_cache * cache,
                                                                const struct ggml_paged_swap_params * params);

// A model with recurrent or sliding-window layers cannot resume from blocks alone. Its runtime keeps the KV of the
// full-attention layers (and of any draft model) in the cache's blocks, and lets the cache take snapshots of the rest.
// A snapshot is all that a sequence's whole blocks do not hold: its recurrent state, its window, and the KV in its last
// block if that is partly full. examples/snapshots.c is such a runtime.
struct ggml_paged_snapshot_params {
    size_t size;
    size_t snapshot_bytes; // the size of one snapshot

    // `read` copies a snapshot out of a sequence, and `write` copies one into a sequence that has just been given cells
    // for all its tokens. Each returns true once the copy is complete, or false if it failed. Of the cache's functions
    // they may call only ggml_paged_cache_length and ggml_paged_cache_table.
    bool (*read)(void * user, int32_t sequence, void * to);
    bool (*write)(void * user, int32_t sequence, const void * from);
    void * user;

    int64_t host_bytes; // the limit for all snapshots; default 1 GiB. Evicted ones go to the store, if there is one.
};

GGML_PAGED_API void ggml_paged_snapshot_defaults(struct ggml_paged_snapshot_params * params, size_t size);

// From now on a prefix is reused only up to a snapshot. A scheduler ends its chunks where a snapshot will be of use,
// takes and restores the snapshots, and ignores drafts. The runtime must reset a sequence's state for a chunk at
// position 0. NULL turns snapshots off. Fails with GGML_PAGED_OUT_OF_ORDER if the cache has a sequence or a scheduler.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_set_snapshots(struct ggml_paged_cache * cache,
                                                                     const struct ggml_paged_snapshot_params * params);

// Publishes the sequence, all of whose tokens `prefix` lists, and takes a snapshot of it. ggml_paged_cache_attach
// restores the snapshot. If the model has other caches too, take snapshots only at the end of a block.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_take_snapshot(struct ggml_paged_cache * cache, int32_t sequence,
                                                                     const struct ggml_paged_prefix * prefix);

// Writes every published block and every snapshot to the store, if there is one.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_save(struct ggml_paged_cache * cache);

// Takes the oldest warning. A failed copy, a full disk or a damaged file fails no call: the prefix is recomputed, and a
// warning is queued. `*text` is NULL if there is no warning, and is valid until this function is next called.
GGML_PAGED_API enum ggml_paged_status ggml_paged_cache_take_warning(struct ggml_paged_cache * cache,
                                                                    const char ** text);

#ifdef __cplusplus
}
#endif

#endif
