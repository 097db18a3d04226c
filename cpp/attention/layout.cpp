#include "cpp/attention/layout.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"

#include <algorithm>
#include <tuple>

namespace ggml_paged {
namespace {

// Threads take tasks as they come free. With this many each, a slow thread holds the others up only briefly.
constexpr int64_t tasks_per_thread = 4;

// A part with fewer keys costs more to start and merge than it saves.
constexpr int32_t min_part_keys = 256;

// Parts start on multiples of this, so that they seldom cut a block.
constexpr int32_t part_alignment = 64;

constexpr int64_t max_keys = 1 << 30;

int32_t rows_of(const Shape & shape, const Task & task) {
    return task.query_count * shape.group;
}

// In units of one row against one key. Reading a key from memory takes about as long as eight of those.
int64_t cost_of(const Shape & shape, const Task & task) {
    constexpr int32_t read_cost = 8;
    return int64_t{task.key_end - task.key_begin + 1} * (task.head_end - task.head_begin) *
           (rows_of(shape, task) + read_cost);
}

} // namespace

size_t task_state_floats(const Shape & shape, const Task & task) {
    return state_floats(shape) * rows_of(shape, task) * (task.head_end - task.head_begin);
}

void Layout::build(const Shape & shape, const Batch & batch) {
    read_runs(shape, batch);
    read_queries(shape, batch);
    cut_into_tiles(shape);

    int64_t total_cost = 0;
    for (const Task & tile : tiles_) {
        total_cost += cost_of(shape, tile);
    }
    const int64_t wanted_tasks = shape.threads == 1 ? 1 : shape.threads * tasks_per_thread;
    const int64_t target_cost = std::max<int64_t>(1, ceil_div(total_cost, wanted_tasks));

    work_.clear();
    splits_ = 0;
    partial_floats_ = 0;
    for (const Task & tile : tiles_) {
        share_out(shape, tile, target_cost);
    }
    std::sort(work_.begin(), work_.end(), [](const Work & a, const Work & b) {
        return std::tie(b.cost, a.task.queries, a.task.head_begin, a.part) <
               std::tie(a.cost, b.task.queries, b.task.head_begin, b.part);
    });
}

Layout::Runs Layout::runs(int32_t sequence) const {
    return {runs_.data() + first_run_[sequence], runs_.data() + first_run_[sequence + 1]};
}

void Layout::read_runs(const Shape & shape, const Batch & batch) {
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
            if (run.slot < 0 || run.length < 1 || run.length > shape.slots - run.slot) {
                fail(GGML_PAGED_INVALID_ARGUMENT, "run ", i, " of sequence ", sequence, " takes ", run.length,
                     " slots from slot ", run.slot, ", but a run takes at least one of the pool's ", shape.slots);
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
        first_run_.push_back(runs_.size());
    }
    first_run_.push_back(runs_.size());
}

void Layout::read_queries(const Shape & shape, const Batch & batch) {
    require_array(batch.query_sequences, batch.queries, "query_sequences");
    require_array(batch.query_positions, batch.queries, "query_positions");
    require_range(batch.queries, 0, shape.queries, "the batch's number of queries");
    queries_.clear();
    for (int32_t row = 0; row < batch.queries; ++row) {
        const int32_t sequence = batch.query_sequences[row];
        const int64_t position = batch.query_positions[row];
        require_range(sequence, 0, batch.sequences - 1, "a query's sequence");
        require_at_least(position, 0, "a query's position");
        const int32_t begin = shape.window > 0 ? keys_before(sequence, position - shape.window + 1) : 0;
        const int32_t end = keys_before(sequence, shape.causal ? position + 1 : int64_t{INT32_MAX} + 1);
        queries_.push_back({row, sequence, static_cast<int32_t>(position), begin, end});
    }
    for (int32_t row = batch.queries; row < shape.queries; ++row) {
        queries_.push_back({row, batch.sequences, 0, 0, 0});
    }
    std::sort(queries_.begin(), queries_.end(), [](const Query & a, const Query & b) {
        return std::tie(a.sequence, a.position, a.row) < std::tie(b.sequence, b.position, b.row);
    });
}

int32_t Layout::keys_before(int32_t sequence, int64_t position) const {
    const Runs all = runs(sequence);
    const ggml_paged_run * run =
        std::partition_point(all.begin(), all.end(), [&](const ggml_paged_run & r) { return r.position < position; });
    if (run == all.begin()) {
        return 0;
    }
    --run;
    return first_key_[run - runs_.data()] +
           static_cast<int32_t>(std::min<int64_t>(run->length, position - run->position));
}

void Layout::cut_into_tiles(const Shape & shape) {
    const int32_t tile_queries = most_rows(shape) / shape.group;
    tiles_.clear();
    for (const Query & query : queries_) {
        if (tiles_.empty() || tiles_.back().queries->sequence != query.sequence ||
            tiles_.back().query_count == tile_queries) {
            tiles_.push_back({&query, 0, query.key_begin, 0, 0, shape.kv_heads, nullptr, 0});
        }
        // Both ends of a query's range rise with its position.
        ++tiles_.back().query_count;
        tiles_.back().key_end = query.key_end;
    }
}

// A wide task takes one head, so that its rows stay in the cache. A narrow one keeps its heads together for as long as
// the keys can be split instead, because the heads of a slot lie side by side in memory.
void Layout::share_out(const Shape & shape, const Task & tile, int64_t target_cost) {
    const int32_t keys = tile.key_end - tile.key_begin;
    const int64_t pieces = ceil_div(cost_of(shape, tile), target_cost);
    const bool wide = rows_of(shape, tile) >= wide_task_rows;
    const int64_t most_parts = std::max(1, keys / min_part_keys);
    const int64_t wanted_parts =
        std::clamp<int64_t>(wide ? ceil_div<int64_t>(pieces, shape.kv_heads) : pieces, 1, most_parts);
    const int64_t head_groups =
        wide ? shape.kv_heads : std::min<int64_t>(shape.kv_heads, ceil_div(pieces, wanted_parts));

    const int32_t part_keys =
        std::max(part_alignment, round_up(ceil_div(keys, static_cast<int32_t>(wanted_parts)), part_alignment));
    const int32_t parts = std::max(1, ceil_div(keys, part_keys));
    for (int64_t heads = 0; heads < head_groups; ++heads) {
        Task task = tile;
        task.head_begin = static_cast<int32_t>(shape.kv_heads * heads / head_groups);
        task.head_end = static_cast<int32_t>(shape.kv_heads * (heads + 1) / head_groups);
        for (int32_t part = 0; part < parts; ++part) {
            task.key_begin = tile.key_begin + part * part_keys;
            task.key_end = task.key_begin + std::min(part_keys, tile.key_end - task.key_begin);
            seek_first_key(task);
            work_.push_back({task, part, parts, splits_, partial_floats_, cost_of(shape, task)});
        }
        if (parts > 1) {
            ++splits_;
            partial_floats_ += task_state_floats(shape, task) * parts;
        }
    }
}

void Layout::seek_first_key(Task & task) const {
    if (task.key_begin == task.key_end) {
        return;
    }
    const int32_t sequence = task.queries->sequence;
    const int32_t * first_key = std::upper_bound(first_key_.data() + first_run_[sequence],
                                                 first_key_.data() + first_run_[sequence + 1], task.key_begin) -
                                1;
    task.run = &runs_[first_key - first_key_.data()];
    task.run_offset = task.key_begin - *first_key;
}

} // namespace ggml_paged
