// Cascade attention: finds the prefixes that sequences share, so that their KV is read once for all of those sequences.
// A query gets a softmax state from each segment of its keys, and the back end merges the states.
#pragma once

#include "cpp/attention/sequences.h"

#include <algorithm>

namespace ggml_paged {

// A Reader is a sequence that has queries in the batch.
struct Reader {
    const Query * queries;
    int32_t query_count;
};

// A Segment is a range of keys that lie in the same cells, at the same positions, for each of its readers.
struct Segment {
    std::vector<Reader> readers;
    int32_t key_begin;
    int32_t key_end;
};

struct CascadeLimits {
    int32_t reader_queries;    // A sequence with more queries fills tasks by itself, and gains nothing from sharing.
    int32_t extra_states;      // A query uses up one of these states for each segment after its first.
    bool exact_splits = false; // If set, segments meet only at the boundaries of exact_splits.h.
};

// Returns enough extra states for two shared prefixes, one within the other, for each of up to 1,024 queries.
inline int32_t cascade_states(const Shape & shape) {
    return shape.queries > 1 ? 2 * std::min(shape.queries, 1024) : 0;
}

// Puts each key of each reader in exactly one segment. The result depends on which keys are shared, but not on where
// they lie in the pool.
std::vector<Segment> find_segments(const Sequences & sequences, const CascadeLimits & limits);

// Calls visit(query) for each query that attends to some of the segment's keys, with its range clipped to the segment.
template <typename Visit>
void for_each_member(const Segment & segment, const Visit & visit) {
    for (const Reader & reader : segment.readers) {
        for (int32_t i = 0; i < reader.query_count; ++i) {
            Query query = reader.queries[i];
            query.key_begin = std::max(query.key_begin, segment.key_begin);
            query.key_end = std::min(query.key_end, segment.key_end);
            if (query.key_begin < query.key_end) {
                visit(query);
            }
        }
    }
}

} // namespace ggml_paged
