// Divides a batch into tasks for the CPU's threads, in three steps:
// 1. Cascade attention (segments.h) groups the queries that share keys, and each group is divided into tiles.
// 2. Split-K divides a tile's keys, if the tile is too large for one thread.
// 3. Each split becomes one or more tasks, by KV head.
#pragma once

#include "cpp/attention/cpu/kernels.h"
#include "cpp/attention/segments.h"

#include <vector>

namespace ggml_paged {

// Splits fall on key numbers and never depend on where a run ends, so the placement of the blocks changes no bit of the
// result. Building a layout again reuses most of its memory.
class Layout {
public:
    // A Work is a task, with the number of its split among the splits of its tile, and its estimated cost.
    struct Work {
        Task task;
        int32_t split;
        int64_t cost;
    };

    // A query gets a softmax state from each split of each of its segments. If it has several, these partial states are
    // stored in the order of their keys until the last is done. A single state gives the result directly.
    struct States {
        size_t first; // an index among the batch's partial states
        int32_t count;
    };

    void build(const Shape & shape, const Batch & batch);

    const Sequences & sequences() const { return sequences_; }

    // The most expensive task comes first, so that the threads finish together.
    const std::vector<Work> & work() const { return work_; }

    const States & states_of(const Query & query) const { return states_[query.row]; }
    size_t partial_states() const { return partial_states_; }

    // Returns which of the query's states this work computes. `query` must refer to an element of `work.task.queries`.
    int32_t state_index(const Work & work, const Query & query) const {
        return first_states_[&query - members_.data()] + work.split;
    }

private:
    void make_tiles(const Shape & shape);
    void split_k_evenly(const Shape & shape, const Task & tile, int64_t wanted_tasks);
    void split_k_exactly(const Shape & shape, const Task & tile, int64_t total_cost);
    void add_tasks(const Shape & shape, const Task & tile, int64_t wanted_tasks);

    Sequences sequences_;
    std::vector<Query> members_;        // Each query appears once for each of its segments, clipped to that segment.
    std::vector<int32_t> first_states_; // [members]: the index of the member's first state among its query's
    std::vector<States> states_;        // [rows of q]
    std::vector<Task> tiles_;           // A tile still has all of its keys and KV heads.
    std::vector<int32_t> split_bounds_; // [splits + 1], for the tile that is being divided
    std::vector<Work> work_;
    size_t partial_states_ = 0;
};

} // namespace ggml_paged
