// This is the input of every back end's planning: each sequence's runs of cells, and the range of keys that each query
// attends to.
#pragma once

#include "cpp/attention/operands.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace ggml_paged {

// A Batch holds the arguments of ggml_paged_plan_set_runs.
struct Batch {
    int32_t sequences;
    const int32_t * run_counts;
    const ggml_paged_run * runs;
    int32_t queries;
    const int32_t * query_sequences;
    const int32_t * query_positions;
};

// Returns the half-open range of positions that a query at `position` attends to.
inline std::pair<int64_t, int64_t> visible_positions(const Shape & shape, int64_t position) {
    int64_t begin = shape.window > 0 ? position - shape.window + 1 : 0;
    int64_t end = shape.causal ? position + 1 : INT64_MAX;
    if (shape.chunk > 0) {
        const int64_t chunk_begin = position / shape.chunk * shape.chunk;
        begin = std::max(begin, chunk_begin);
        end = std::min(end, chunk_begin + shape.chunk);
    }
    return {begin, end};
}

struct Runs {
    const ggml_paged_run * first;
    const ggml_paged_run * last;

    const ggml_paged_run * begin() const { return first; }
    const ggml_paged_run * end() const { return last; }
};

// A Cursor points at one key of a sequence.
struct Cursor {
    const ggml_paged_run * run;
    int32_t offset;

    int32_t cell() const { return run->slot + offset; }
    int32_t position() const { return run->position + offset; }
    int32_t left_in_run() const { return run->length - offset; }

    // `keys` must be at most left_in_run().
    void advance(int32_t keys) {
        offset += keys;
        if (offset == run->length) {
            *this = {run + 1, 0};
        }
    }
};

// Holds a checked copy of a batch, with each sequence's keys numbered in position order. Reading another batch reuses
// the memory.
class Sequences {
public:
    void read(const Shape & shape, const Batch & batch);

    // Returns a query for every row of q, sorted by sequence and position. Unused rows belong to an extra sequence that
    // has no keys.
    const std::vector<Query> & queries() const { return queries_; }
    Runs runs(int32_t sequence) const;

    // A sequence's keys are numbered from first_key() to before length(). The first key is 0, except in exact mode.
    int32_t first_key(int32_t sequence) const;
    int32_t length(int32_t sequence) const;

    // Returns a cursor at `key`, or at the first key if that is later. The cursor's run is null if the sequence has no
    // keys.
    Cursor seek(int32_t sequence, int32_t key) const;

private:
    void read_runs(const Shape & shape, const Batch & batch);
    void read_queries(const Shape & shape, const Batch & batch);
    int32_t keys_before(int32_t sequence, int64_t position) const;

    std::vector<ggml_paged_run> runs_;
    std::vector<int32_t> first_key_; // [runs]
    std::vector<size_t> first_run_;  // [sequences + 2]
    std::vector<Query> queries_;
};

} // namespace ggml_paged
