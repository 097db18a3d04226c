#include "cpp/attention/layout.h"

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
    sequences_.read(shape, batch);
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

void Layout::cut_into_tiles(const Shape & shape) {
    const int32_t tile_queries = most_rows(shape) / shape.group;
    tiles_.clear();
    for (const Query & query : sequences_.queries()) {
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
            const Cursor first = sequences_.seek(task.queries->sequence, task.key_begin);
            task.run = first.run;
            task.run_offset = first.offset;
            work_.push_back({task, part, parts, splits_, partial_floats_, cost_of(shape, task)});
        }
        if (parts > 1) {
            ++splits_;
            partial_floats_ += task_state_floats(shape, task) * parts;
        }
    }
}

} // namespace ggml_paged
