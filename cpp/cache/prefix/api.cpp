// Implements the C API of ggml_paged/prefix.h.
#include "cpp/cache/handle.h"
#include "cpp/common/arguments.h"
#include "ggml_paged/prefix.h"

using namespace ggml_paged;

namespace {

constexpr int32_t max_caches = 1024;

Prefix read_prefix(const ggml_paged_prefix * prefix) {
    return Prefix::from(read_params(&required(prefix, "prefix"), ggml_paged_prefix_defaults));
}

} // namespace

void ggml_paged_prefix_defaults(ggml_paged_prefix * prefix, size_t size) {
    write_defaults(ggml_paged_prefix{}, prefix, size);
}

ggml_paged_status ggml_paged_cache_publish(ggml_paged_cache * cache, int32_t sequence,
                                           const ggml_paged_prefix * prefix) {
    return guard([&] {
        BlockTables & tables = tables_to_change(cache, sequence);
        const Prefix given = read_prefix(prefix);
        require_range(given.length(), 1, tables.length(sequence), "the number of the sequence's tokens to publish");
        tables.prefixes().publish(sequence, given, given.length());
    });
}

ggml_paged_status ggml_paged_cache_match(ggml_paged_cache * const * caches, int32_t count,
                                         const ggml_paged_prefix * prefix, int32_t * length) {
    return guard([&] {
        int32_t & out = required(length, "length");
        require_range(count, 1, max_caches, "the number of caches");
        require_array(static_cast<const void *>(caches), count, "caches");
        const Prefix given = read_prefix(prefix);
        const int32_t block_size = tables_of(caches[0]).pool().block_size();
        int32_t blocks = std::max(0, given.length() - 1) / block_size;
        std::vector<std::vector<PrefixCache::Location>> locations;
        for (int32_t i = 0; i < count; ++i) {
            require_range(tables_of(caches[i]).pool().block_size(), block_size, block_size, "each cache's block_size");
            locations.push_back(tables_of(caches[i]).prefixes().locate(given, blocks));
        }
        // Shorten the prefix until every cache can resume after it. Under a sliding window, a cache that can resume
        // after a longer prefix may not after a shorter one, so all are asked again.
        for (int32_t i = 0; i < count;) {
            if (tables_of(caches[i]).prefixes().can_resume(locations[i], blocks)) {
                ++i;
            } else {
                --blocks;
                i = 0;
            }
        }
        out = blocks * block_size;
    });
}

ggml_paged_status ggml_paged_cache_attach(ggml_paged_cache * cache, int32_t sequence, const ggml_paged_prefix * prefix,
                                          int32_t * length) {
    return guard([&] {
        int32_t & out = required(length, "length");
        BlockTables & tables = tables_to_change(cache, sequence);
        const Prefix given = read_prefix(prefix);
        require_at_least(sequence, 0, "sequence");
        if (tables.length(sequence) > 0) {
            fail(GGML_PAGED_EXISTS, "cannot attach a prefix to sequence ", sequence, ", which holds tokens");
        }
        PrefixCache & prefixes = tables.prefixes();
        const int32_t block_size = tables.pool().block_size();
        const int32_t blocks = prefixes.longest_resumable(prefixes.locate(given, given.length() / block_size));
        out = prefixes.attach(sequence, given, blocks) * block_size;
    });
}

void ggml_paged_swap_defaults(ggml_paged_swap_params * params, size_t size) {
    ggml_paged_swap_params defaults{};
    defaults.store_bytes = int64_t{8} << 30;
    write_defaults(defaults, params, size);
}

ggml_paged_status ggml_paged_cache_set_swap(ggml_paged_cache * cache, const ggml_paged_swap_params * params) {
    return guard([&] {
        PrefixCache & prefixes = tables_of(cache).prefixes();
        if (params != nullptr) {
            prefixes.set_swap(read_params(params, ggml_paged_swap_defaults));
        } else {
            prefixes.remove_swap();
        }
    });
}

ggml_paged_status ggml_paged_cache_save(ggml_paged_cache * cache) {
    return guard([&] { tables_of(cache).prefixes().save(); });
}

ggml_paged_status ggml_paged_cache_take_warning(ggml_paged_cache * cache, const char ** text) {
    return guard([&] {
        const char *& out = required(text, "text");
        out = tables_of(cache).prefixes().take_warning();
    });
}
