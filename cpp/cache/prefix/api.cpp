// Implements the C API of ggml_paged/prefix.h.
#include "cpp/cache/coordinator.h"
#include "cpp/cache/handle.h"
#include "cpp/common/arguments.h"
#include "ggml_paged/prefix.h"

using namespace ggml_paged;

namespace {

constexpr int32_t max_caches = 1024;

Prefix read_prefix(const ggml_paged_prefix * prefix) {
    return Prefix::from(read_params(&required(prefix, "prefix"), ggml_paged_prefix_defaults));
}

// The state of a runtime's own layers, which the cache reaches through the runtime's callbacks.
class RuntimeState final : public SequenceState {
public:
    RuntimeState(BlockTables & tables, const ggml_paged_snapshot_params & params) : tables_(tables), params_(params) {
        require_range(static_cast<int64_t>(params.snapshot_bytes), 1, int64_t{1} << 32, "snapshot_bytes");
        require_at_least(params.host_bytes, 0, "host_bytes");
        if (params.read == nullptr || params.write == nullptr) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "snapshots need both `read` and `write`");
        }
    }

    size_t size(int32_t /*sequence*/) const override { return params_.snapshot_bytes; }
    bool read(int32_t sequence, char * to) const override { return params_.read(params_.user, sequence, to); }

    bool write(int32_t sequence, int32_t length, const std::string & snapshot) override {
        const int32_t missing = length - tables_.length(sequence);
        if (snapshot.size() != params_.snapshot_bytes || (missing > 0 && tables_.pool().available_blocks() == 0)) {
            return false;
        }
        tables_.append(sequence, missing, nullptr, nullptr);
        return params_.write(params_.user, sequence, snapshot.data());
    }

    bool can_resume(int32_t sequence, const Prefix & /*prefix*/, int32_t length) const override {
        return length == tables_.length(sequence);
    }

private:
    BlockTables & tables_;
    ggml_paged_snapshot_params params_;
};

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
        PrefixCache * index = &tables_of(caches[0]).prefixes();
        std::vector<Tables *> groups;
        for (int32_t i = 0; i < count; ++i) {
            Tables & group = tables_of(caches[i]);
            require_range(group.pool().block_size(), block_size, block_size, "each cache's block_size");
            if (group.prefixes().snapshots() != nullptr && &group.prefixes() != index) {
                if (index->snapshots() != nullptr) {
                    fail(GGML_PAGED_INVALID_ARGUMENT, "only one of a model's caches may take snapshots");
                }
                index = &group.prefixes();
            }
            groups.push_back(&group);
        }
        out = Coordinator(*index, groups).find(given, std::max(0, given.length() - 1)).tokens;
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
        Coordinator coordinator(tables);
        out = coordinator.resume(sequence, given, coordinator.find(given, given.length()));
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

void ggml_paged_snapshot_defaults(ggml_paged_snapshot_params * params, size_t size) {
    ggml_paged_snapshot_params defaults{};
    defaults.host_bytes = int64_t{1} << 30;
    write_defaults(defaults, params, size);
}

ggml_paged_status ggml_paged_cache_set_snapshots(ggml_paged_cache * cache, const ggml_paged_snapshot_params * params) {
    return guard([&] {
        BlockTables & tables = tables_of(cache);
        if (!cache->scheduled_tokens.expired() || tables.pool().used_cells() > 0) {
            fail(GGML_PAGED_OUT_OF_ORDER, "set snapshots before the cache has a sequence or a scheduler");
        }
        const auto chosen = read_params(params, ggml_paged_snapshot_defaults);
        tables.prefixes().set_snapshots(params != nullptr ? std::make_unique<RuntimeState>(tables, chosen) : nullptr,
                                        chosen.host_bytes);
    });
}

ggml_paged_status ggml_paged_cache_take_snapshot(ggml_paged_cache * cache, int32_t sequence,
                                                 const ggml_paged_prefix * prefix) {
    return guard([&] {
        BlockTables & tables = tables_to_change(cache, sequence);
        const Prefix given = read_prefix(prefix);
        if (tables.prefixes().snapshots() == nullptr) {
            fail(GGML_PAGED_OUT_OF_ORDER, "the cache takes no snapshots: call ggml_paged_cache_set_snapshots first");
        }
        if (given.length() == 0 || given.length() != tables.length(sequence)) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "a snapshot needs all the tokens of its sequence, but ", given.length(),
                 " are given and sequence ", sequence, " has ", tables.length(sequence));
        }
        Coordinator(tables).take_snapshot(sequence, given);
    });
}

ggml_paged_status ggml_paged_cache_save(ggml_paged_cache * cache) {
    return guard([&] { Coordinator(tables_of(cache)).save(); });
}

ggml_paged_status ggml_paged_cache_take_warning(ggml_paged_cache * cache, const char ** text) {
    return guard([&] {
        const char *& out = required(text, "text");
        out = tables_of(cache).prefixes().warnings().take();
    });
}
