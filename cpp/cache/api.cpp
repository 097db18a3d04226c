// Implements the C API of ggml_paged/cache.h.
#include "cpp/cache/handle.h"
#include "cpp/common/arguments.h"
#include "ggml_paged/cache.h"

using namespace ggml_paged;

void ggml_paged_cache_defaults(ggml_paged_cache_params * params, size_t size) {
    ggml_paged_cache_params defaults{};
    defaults.block_size = default_block_size;
    write_defaults(defaults, params, size);
}

ggml_paged_status ggml_paged_cache_create(const ggml_paged_cache_params * params, ggml_paged_cache ** cache) {
    return guard([&] {
        auto & out = required(cache, "cache");
        const auto chosen = read_params(params, ggml_paged_cache_defaults);
        out = new ggml_paged_cache{
            std::make_shared<BlockTables>(chosen.blocks, chosen.block_size, chosen.window, chosen.hash), {}};
    });
}

void ggml_paged_cache_free(ggml_paged_cache * cache) {
    delete cache;
}

ggml_paged_status ggml_paged_cache_append(ggml_paged_cache * cache, int32_t sequence, int32_t tokens, int32_t * slots,
                                          ggml_paged_copy * copy) {
    return guard([&] {
        int32_t * scheduled = tokens > 0 ? scheduled_tokens_of(cache, sequence) : nullptr;
        if (scheduled != nullptr && tokens != *scheduled) {
            fail(GGML_PAGED_OUT_OF_ORDER, "the scheduler asks for ", *scheduled, " more tokens in its sequence ",
                 sequence, ", not ", tokens, ": append each chunk of a step once, and whole");
        }
        tables_of(cache).append(sequence, tokens, slots, copy);
        if (scheduled != nullptr) {
            *scheduled = 0;
        }
    });
}

ggml_paged_status ggml_paged_cache_fork(ggml_paged_cache * cache, int32_t parent, int32_t child) {
    return guard([&] { tables_to_change(cache, child).fork(parent, child, tables_of(cache).length(parent)); });
}

ggml_paged_status ggml_paged_cache_truncate(ggml_paged_cache * cache, int32_t sequence, int32_t length) {
    return guard([&] {
        tables_to_change(cache, sequence).check_truncate(sequence, length);
        tables_of(cache).truncate(sequence, length);
    });
}

ggml_paged_status ggml_paged_cache_release(ggml_paged_cache * cache, int32_t sequence) {
    return ggml_paged_cache_truncate(cache, sequence, 0);
}

ggml_paged_status ggml_paged_cache_length(const ggml_paged_cache * cache, int32_t sequence, int32_t * length) {
    return guard([&] { required(length, "length") = tables_of(cache).length(sequence); });
}

ggml_paged_status ggml_paged_cache_table(const ggml_paged_cache * cache, int32_t sequence, const int32_t ** blocks,
                                         int32_t * count) {
    return guard([&] {
        const std::vector<int32_t> & table = tables_of(cache).blocks(sequence);
        required(count, "count");
        required(blocks, "blocks") = table.data();
        *count = static_cast<int32_t>(table.size());
    });
}

ggml_paged_status ggml_paged_cache_get_stats(const ggml_paged_cache * cache, ggml_paged_cache_stats * stats,
                                             size_t size) {
    return guard([&] { write_struct(tables_of(cache).stats(), stats, size, "stats"); });
}

ggml_paged_status ggml_paged_cache_check(const ggml_paged_cache * cache) {
    return guard([&] { tables_of(cache).check(); });
}
