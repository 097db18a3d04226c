#include "cpp/attention/sequences.h"

#include "cpp/common/arguments.h"

#include <algorithm>
#include <tuple>

namespace ggml_paged {
namespace {

constexpr int64_t max_keys = 1 << 30;

} // namespace

void Sequences::read(const Shape & shape, const Batch & batch) {
    read_runs(shape, batch);
    read_queries(shape, batch);
}

int32_t Sequences::first_key(int32_t sequence) const {
    return length(sequence) > 0 ? first_key_[first_run_[sequence]] : 0;
}

int32_t Sequences::length(int32_t sequence) const {
    const size_t end = first_run_[sequence + 1];
    return end > first_run_[sequence] ? first_key_[end - 1] + runs_[end - 1].length : 0;
}

Cursor Sequences::seek(int32_t sequence, int32_t key) const {
    if (length(sequence) == 0) {
        return {nullptr, 0};
    }
    key = std::max(key, first_key(sequence));
    const int32_t * start =
        std::upper_bound(first_key_.data() + first_run_[sequence], first_key_.data() + first_run_[sequence + 1], key) -
        1;
    return {&runs_[start - first_key_.data()], key - *start};
}

Runs Sequences::runs(int32_t sequence) const {
    return {runs_.data() + first_run_[sequence], runs_.data() + first_run_[sequence + 1]};
}

void Sequences::read_runs(const Shape & shape, const Batch & batch) {
    require_array(batch.run_counts, batch.sequences, "run_counts");
    runs_.clear();
    first_key_.clear();
    first_run_.assign(1, 0);
    for (int32_t sequence = 0; sequence < batch.sequences; ++sequence) {
        require_array(batch.runs, batch.run_counts[sequence], "runs");
        int64_t keys = 0;
        int64_t last_position = 0;
        for (int32_t i = 0; i < batch.run_counts[sequence]; ++i) {
            const ggml_paged_run & run = batch.runs[runs_.size()];
            if (run.slot < 0 || run.length < 1 || run.length > shape.cells - run.slot) {
                fail(GGML_PAGED_INVALID_ARGUMENT, "run ", i, " of sequence ", sequence, " takes ", run.length,
                     " cells from cell ", run.slot, ", but a run takes at least one of the pool's ", shape.cells);
            }
            if (run.position < last_position) {
                fail(GGML_PAGED_INVALID_ARGUMENT, "run ", i, " of sequence ", sequence, " starts at position ",
                     run.position, ", before ", last_position, ": runs go in position order, from 0 up");
            }
            last_position = int64_t{run.position} + run.length - 1;
            runs_.push_back(run);
            first_key_.push_back(static_cast<int32_t>(keys));
            keys += run.length;
            require_range(last_position, 0, INT32_MAX, "a key's position");
            require_range(keys, 0, max_keys, "a sequence's length");
        }
        // Exact mode numbers the keys back from the last position, so that no number changes when the keys that have
        // left a window are freed.
        if (shape.exact && last_position >= keys) {
            require_range(last_position, 0, max_keys - 1, "in exact mode, a key's position");
            for (size_t run = first_run_.back(); run < runs_.size(); ++run) {
                first_key_[run] += static_cast<int32_t>(last_position + 1 - keys);
            }
        }
        first_run_.push_back(runs_.size());
    }
    first_run_.push_back(runs_.size());
}

void Sequences::read_queries(const Shape & shape, const Batch & batch) {
    require_array(batch.query_sequences, batch.queries, "query_sequences");
    require_array(batch.query_positions, batch.queries, "query_positions");
    require_range(batch.queries, 0, shape.queries, "the batch's number of queries");
    queries_.clear();
    for (int32_t row = 0; row < batch.queries; ++row) {
        const int32_t sequence = batch.query_sequences[row];
        const int64_t position = batch.query_positions[row];
        require_range(sequence, 0, batch.sequences - 1, "a query's sequence");
        require_at_least(position, 0, "a query's position");
        const auto [begin, end] = visible_positions(shape, position);
        queries_.push_back(
            {row, sequence, static_cast<int32_t>(position), keys_before(sequence, begin), keys_before(sequence, end)});
    }
    for (int32_t row = batch.queries; row < shape.queries; ++row) {
        queries_.push_back({row, batch.sequences, 0, 0, 0});
    }
    std::sort(queries_.begin(), queries_.end(), [](const Query & a, const Query & b) {
        return std::tie(a.sequence, a.position, a.row) < std::tie(b.sequence, b.position, b.row);
    });
}

int32_t Sequences::keys_before(int32_t sequence, int64_t position) const {
    const Runs all = runs(sequence);
    const ggml_paged_run * run =
        std::partition_point(all.begin(), all.end(), [&](const ggml_paged_run & r) { return r.position < position; });
    if (run == all.begin()) {
        return first_key(sequence);
    }
    --run;
    return first_key_[run - runs_.data()] +
           static_cast<int32_t>(std::min<int64_t>(run->length, position - run->position));
}

} // namespace ggml_paged
