#pragma once

#include "cpp/attention/task.h"

#include <vector>

namespace ggml_paged {

// The arguments of ggml_paged_plan_set_runs.
struct Batch {
    int32_t sequences;
    const int32_t * run_counts;
    const ggml_paged_run * runs;
    int32_t queries;
    const int32_t * query_sequences;
    const int32_t * query_positions;
};

// A batch, checked and cut into tasks. Building it again reuses its memory.
//
// The cuts fall on key numbers, never on run boundaries, so where the blocks lie changes no bit of the result.
class Layout {
public:
    // One task, or one of several that split the same rows' keys. The states of those wait among the partials, one part
    // after another, until the last is done.
    struct Work {
        Task task;
        int32_t part;
        int32_t parts;
        int32_t split;   // which group of parts
        size_t partials; // where the group's states start
        int64_t cost;
    };

    struct Runs {
        const ggml_paged_run * first;
        const ggml_paged_run * last;

        const ggml_paged_run * begin() const { return first; }
        const ggml_paged_run * end() const { return last; }
    };

    void build(const Shape & shape, const Batch & batch);

    // One for every row of q, by sequence and position. Unused rows belong to a sequence with no keys.
    const std::vector<Query> & queries() const { return queries_; }
    Runs runs(int32_t sequence) const;

    // Dearest first, so that the threads end together.
    const std::vector<Work> & work() const { return work_; }
    int32_t splits() const { return splits_; }
    size_t partial_floats() const { return partial_floats_; }

private:
    void read_runs(const Shape & shape, const Batch & batch);
    void read_queries(const Shape & shape, const Batch & batch);
    int32_t keys_before(int32_t sequence, int64_t position) const;
    void cut_into_tiles(const Shape & shape);
    void share_out(const Shape & shape, const Task & tile, int64_t target_cost);
    void seek_first_key(Task & task) const;

    std::vector<ggml_paged_run> runs_;
    std::vector<int32_t> first_key_; // [runs]
    std::vector<size_t> first_run_;  // [sequences + 2]
    std::vector<Query> queries_;
    std::vector<Task> tiles_; // each with all of its keys and heads
    std::vector<Work> work_;
    int32_t splits_ = 0;
    size_t partial_floats_ = 0;
};

// The floats that a task's states take.
size_t task_state_floats(const Shape & shape, const Task & task);

} // namespace ggml_paged
