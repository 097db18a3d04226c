// Finds the keys that sequences share, so that each is read once for all of them.
#pragma once

#include "cpp/attention/sequences.h"

#include <algorithm>

namespace ggml_paged {

// A sequence that has queries in the batch.
struct Reader {
    const Query * queries;
    int32_t query_count;
};

// A range of keys that are the same slots, at the same positions, for each of its readers.
struct Segment {
    std::vector<Reader> readers;
    int32_t key_begin;
    int32_t key_end;
};

struct SharingLimits {
    int32_t reader_queries;   // a sequence with more fills tasks of its own, and gains nothing
    int32_t extra_states;     // a query needs one for each segment past its first
    bool exact_parts = false; // segments meet only where exact mode's parts do
};

// Room for two shared prefixes, one within the other, for each of up to 1,024 queries.
inline int32_t sharing_states(const Shape & shape) {
    return shape.queries > 1 ? 2 * std::min(shape.queries, 1024) : 0;
}

// Each key of each reader is in one segment. The result depends on which keys are shared, but not on where they lie.
std::vector<Segment> find_segments(const Sequences & sequences, const SharingLimits & limits);

// Calls visit(query) for each query that sees some of the segment's keys, with its range cut down to those.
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
