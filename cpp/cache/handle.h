// Defines the struct behind the C API's cache handle, and the checks that the API's functions share.
#pragma once

#include "cpp/cache/block_tables.h"
#include "cpp/common/arguments.h"

#include <memory>

struct ggml_paged_cache {
    // The pointer is shared so that a scheduler may outlive the handle.
    std::shared_ptr<ggml_paged::BlockTables> tables;

    // For each of a scheduler's sequences, the vector counts the tokens that the caller has yet to append in the
    // current step. The pointer is expired while the cache has no scheduler.
    std::weak_ptr<std::vector<int32_t>> scheduled_tokens;
};

namespace ggml_paged {

inline BlockTables & tables_of(const ggml_paged_cache * cache) {
    return *required(cache, "cache").tables;
}

// Returns the sequence's entry in `scheduled_tokens`, or null if no scheduler owns the sequence.
inline int32_t * scheduled_tokens_of(const ggml_paged_cache * cache, int32_t sequence) {
    const std::shared_ptr<std::vector<int32_t>> counts = required(cache, "cache").scheduled_tokens.lock();
    return counts && sequence >= 0 && static_cast<size_t>(sequence) < counts->size() ? &(*counts)[sequence] : nullptr;
}

// Returns the tables, or throws if a scheduler owns the sequence.
inline BlockTables & tables_to_change(const ggml_paged_cache * cache, int32_t sequence) {
    if (scheduled_tokens_of(cache, sequence) != nullptr) {
        fail(GGML_PAGED_OUT_OF_ORDER, "sequence ", sequence,
             " is the scheduler's, as are all below its max_sequences: only append to it what a step asks for");
    }
    return tables_of(cache);
}

} // namespace ggml_paged
