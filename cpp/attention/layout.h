#pragma once

#include "cpp/attention/sequences.h"

#include <vector>

namespace ggml_paged {

// A batch, cut into tasks for the processor's threads. Building it again reuses its memory.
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

    void build(const Shape & shape, const Batch & batch);

    const Sequences & sequences() const { return sequences_; }

    // Dearest first, so that the threads end together.
    const std::vector<Work> & work() const { return work_; }
    int32_t splits() const { return splits_; }
    size_t partial_floats() const { return partial_floats_; }

private:
    void cut_into_tiles(const Shape & shape);
    void share_out(const Shape & shape, const Task & tile, int64_t target_cost);

    Sequences sequences_;
    std::vector<Task> tiles_; // each with all of its keys and heads
    std::vector<Work> work_;
    int32_t splits_ = 0;
    size_t partial_floats_ = 0;
};

// The floats that a task's states take.
size_t task_state_floats(const Shape & shape, const Task & task);

} // namespace ggml_paged
