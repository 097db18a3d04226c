#include "cpp/attention/cpu/layout.h"

#include "cpp/attention/exact_splits.h"
#include "cpp/common/arithmetic.h"

#include <algorithm>
#include <tuple>

namespace ggml_paged {
namespace {

// A split with fewer keys costs more to start and to merge than it saves.
constexpr int32_t min_split_keys = 256;

// Splits start a multiple of this many keys into their tile, so that they seldom divide a block.
constexpr int32_t split_alignment = 128;

int32_t query_rows_of(const Shape & shape, const Task & task) {
    return task.query_count * shape.group;
}

bool is_prefill(const Shape & shape, const Task & task) {
    return query_rows_of(shape, task) >= prefill_task_rows;
}

int32_t tile_queries(const Shape & shape) {
    return most_rows(shape) / shape.group;
}

// Estimates a task's time, in units of one row against one key. Reading a key from memory takes about four units.
int64_t cost_of(const Shape & shape, const Task & task) {
    constexpr int32_t read_cost = 4;
    return int64_t{task.key_end - task.key_begin + 1} * (task.head_end - task.head_begin) *
           (query_rows_of(shape, task) + read_cost);
}

// Returns the cost to aim for in one task. Threads take tasks as they become free, and the last thread to finish delays
// the others by up to one task. So each thread gets at least 4 tasks, and up to 16 if the tasks stay large enough to
// hide the cost of starting them.
int64_t target_cost(int64_t total_cost, int64_t threads) {
    constexpr int64_t large_task = 100000;
    const auto share = [&](int64_t tasks) { return ceil_div(total_cost, threads * tasks); };
    return threads == 1 ? total_cost : std::clamp(large_task, share(16), share(4));
}

} // namespace

void Layout::build(const Shape & shape, const Batch & batch) {
    sequences_.read(shape, batch);
    make_tiles(shape);

    int64_t total_cost = 0;
    for (const Task & tile : tiles_) {
        total_cost += cost_of(shape, tile);
    }
    const int64_t target = std::max<int64_t>(1, target_cost(total_cost, shape.threads));
    work_.clear();
    first_states_.resize(members_.size());
    states_.assign(shape.queries, {});
    for (const Task & tile : tiles_) {
        const int64_t wanted_tasks = ceil_div(cost_of(shape, tile), target);
        if (shape.exact) {
            split_k_exactly(shape, tile, total_cost);
        } else {
            split_k_evenly(shape, tile, wanted_tasks);
        }
        add_tasks(shape, tile, wanted_tasks);
    }
    std::sort(work_.begin(), work_.end(), [](const Work & a, const Work & b) {
        return std::tie(b.cost, a.task.queries, a.task.head_begin, a.split) <
               std::tie(a.cost, b.task.queries, b.task.head_begin, b.split);
    });

    partial_states_ = 0;
    for (States & states : states_) {
        states.first = partial_states_;
        partial_states_ += states.count > 1 ? states.count : 0;
    }
}

void Layout::make_tiles(const Shape & shape) {
    members_.clear();
    std::vector<size_t> ends;
    const CascadeLimits limits = {tile_queries(shape) / 2, cascade_states(shape), shape.exact};
    for (const Segment & segment : find_segments(sequences_, limits)) {
        const auto first = static_cast<ptrdiff_t>(members_.size());
        for_each_member(segment, [&](const Query & member) { members_.push_back(member); });
        std::sort(members_.begin() + first, members_.end(), [](const Query & a, const Query & b) {
            return std::tie(a.position, a.row) < std::tie(b.position, b.row);
        });
        ends.push_back(members_.size());
    }
    // Queries that attend to no key still need a task, which writes their zeros.
    for (const Query & query : sequences_.queries()) {
        if (query.key_begin == query.key_end) {
            members_.push_back({query.row, query.sequence, query.position, 0, 0});
        }
    }
    ends.push_back(members_.size());

    tiles_.clear();
    size_t first = 0;
    for (const size_t end : ends) {
        for (; first < end; first += tiles_.back().query_count) {
            const auto count = static_cast<int32_t>(std::min<size_t>(tile_queries(shape), end - first));
            const Query * queries = &members_[first];
            tiles_.push_back(
                {queries, count, queries->key_begin, queries[count - 1].key_end, 0, shape.kv_heads, nullptr, 0});
        }
    }
}

// A prefill task takes one KV head, so that its rows stay in the cache. A decode task keeps its KV heads together for
// as long as the keys can be split instead, because the heads of a cell lie side by side in memory.
void Layout::split_k_evenly(const Shape & shape, const Task & tile, int64_t wanted_tasks) {
    const int32_t keys = tile.key_end - tile.key_begin;
    const int64_t wanted = is_prefill(shape, tile) ? ceil_div<int64_t>(wanted_tasks, shape.kv_heads) : wanted_tasks;
    const int64_t splits = std::clamp<int64_t>(wanted, 1, std::max(1, keys / min_split_keys));
    const int64_t units = ceil_div(keys, split_alignment);
    split_bounds_.clear();
    for (int64_t split = 0; split <= splits; ++split) {
        split_bounds_.push_back(tile.key_begin +
                                std::min(keys, static_cast<int32_t>(units * split / splits * split_alignment)));
    }
}

// Exact mode splits at fixed positions. A prefill task can also merge those splits by itself, so a prefill tile stays
// whole if its queries have no earlier states and the threads have enough other work.
void Layout::split_k_exactly(const Shape & shape, const Task & tile, int64_t total_cost) {
    const auto is_first = [&](const Query & query) { return states_of(query).count == 0; };
    const bool stays_whole =
        is_prefill(shape, tile) && std::all_of(tile.queries, tile.queries + tile.query_count, is_first) &&
        (shape.threads == 1 || cost_of(shape, tile) / shape.kv_heads * 4 * shape.threads <= total_cost);
    split_bounds_.assign(1, tile.key_begin);
    do {
        const int32_t split_end = exact_split_begin(split_bounds_.back()) + exact_split_keys(split_bounds_.back());
        split_bounds_.push_back(stays_whole ? tile.key_end : std::min(split_end, tile.key_end));
    } while (split_bounds_.back() < tile.key_end);
}

// Adds a task for each of the tile's splits and each group of KV heads, and counts the states of the tile's queries.
void Layout::add_tasks(const Shape & shape, const Task & tile, int64_t wanted_tasks) {
    const auto splits = static_cast<int32_t>(split_bounds_.size() - 1);
    const int64_t head_groups = is_prefill(shape, tile)
                                    ? shape.kv_heads
                                    : std::min<int64_t>(shape.kv_heads, ceil_div<int64_t>(wanted_tasks, splits));
    for (int32_t split = 0; split < splits; ++split) {
        Task task = tile;
        task.key_begin = split_bounds_[split];
        task.key_end = split_bounds_[split + 1];
        const Cursor first = sequences_.seek(task.queries->sequence, task.key_begin);
        task.run = first.run;
        task.run_offset = first.offset;
        for (int64_t heads = 0; heads < head_groups; ++heads) {
            task.head_begin = static_cast<int32_t>(shape.kv_heads * heads / head_groups);
            task.head_end = static_cast<int32_t>(shape.kv_heads * (heads + 1) / head_groups);
            work_.push_back({task, split, cost_of(shape, task)});
        }
    }
    for (const Query * member = tile.queries; member < tile.queries + tile.query_count; ++member) {
        int32_t & count = states_[member->row].count;
        first_states_[member - members_.data()] = count;
        count += splits;
    }
}

} // namespace ggml_paged
