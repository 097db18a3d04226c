#pragma once

#include "cpp/attention/segments.h"

#include <vector>

namespace ggml_paged {

// A batch, cut into tasks for the processor's threads. Building it again reuses most of its memory.
//
// The cuts fall on key numbers, never on run boundaries, so where the blocks lie changes no bit of the result.
class Layout {
public:
    // A task's queries and heads may have other parts, for other keys.
    struct Work {
        Task task;
        int32_t part;
        int64_t cost;
    };

    // A query that is in several parts or segments gets a softmax state from each. Those wait, in the order of their
    // keys, until the last is done. The state of any other query is its result.
    struct States {
        size_t first; // among those that wait
        int32_t count;
    };

    void build(const Shape & shape, const Batch & batch);

    const Sequences & sequences() const { return sequences_; }

    // Dearest first, so that the threads end together.
    const std::vector<Work> & work() const { return work_; }

    const States & states_of(const Query & query) const { return states_[query.row]; }
    size_t waiting_states() const { return waiting_states_; }

    // Which of its states one of the work's queries gets from it.
    int32_t state_from(const Work & work, const Query & query) const {
        return first_parts_[&query - members_.data()] + work.part;
    }

private:
    void cut_into_tiles(const Shape & shape);
    void cut_evenly(const Shape & shape, const Task & tile, int64_t pieces);
    void cut_exactly(const Shape & shape, const Task & tile, int64_t total_cost);
    void share_out(const Shape & shape, const Task & tile, int64_t pieces);

    Sequences sequences_;
    std::vector<Query> members_;       // a query once for each of its segments, with the keys that it sees there
    std::vector<int32_t> first_parts_; // [members]
    std::vector<States> states_;       // [rows of q]
    std::vector<Task> tiles_;          // each with all of its keys and heads
    std::vector<int32_t> cuts_;        // where one tile's parts begin, and then its end
    std::vector<Work> work_;
    size_t waiting_states_ = 0;
};

} // namespace ggml_paged
