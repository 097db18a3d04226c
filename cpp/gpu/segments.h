// Finds the keys that sequences share, so that each is read once for all of them.
#pragma once

#include "cpp/attention/sequences.h"

namespace ggml_paged::gpu {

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
    int32_t reader_queries; // a sequence with more fills tasks of its own, and gains nothing
    int32_t extra_states;   // a query needs one for each segment past its first
};

// Each key of each reader is in one segment. The result depends on which keys are shared, but not on where they lie.
std::vector<Segment> find_segments(const Sequences & sequences, const SharingLimits & limits);

} // namespace ggml_paged::gpu
