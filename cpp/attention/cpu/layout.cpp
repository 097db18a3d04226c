#include "cpp/attention/cpu/layout.h"

#include "cpp/common/arithmetic.h"

#include <algorithm>
#include <tuple>

namespace ggml_paged {
namespace {

// A part with fewer keys costs more to start and merge than it saves.
constexpr int32_t min_part_keys = 256;

// Parts start on multiples of this, so that they seldom cut a block.
constexpr int32_t part_alignment = 128;

int32_t rows_of(const Shape & shape, const Task & task) {
    return task.query_count * shape.group;
}

bool is_wide(const Shape & shape, const Task & task) {
    return rows_of(shape, task) >= prefill_task_rows;
}

int32_t tile_queries(const Shape & shape) {
    return most_rows(shape) / shape.group;
}

// In units of one row against one key. Reading a key from memory takes about as long as four of those.
int64_t cost_of(const Shape & shape, const Task & task) {
    constexpr int32_t read_cost = 4;
    return int64_t{task.key_end - task.key_begin + 1} * (task.head_end - task.head_begin) *
           (rows_of(shape, task) + read_cost);
}

// Threads take tasks as they come free, and the last to end holds up the others for up to one task. So each thread gets
// at least 4, and up to 16 while they stay large enough for their start to cost nothing.
int64_t target_cost(int64_t total_cost, int64_t threads) {
    constexpr int64_t large_task = 100000;
    const auto share = [&](int64_t tasks) { return ceil_div(total_cost, threads * tasks); };
    return threads == 1 ? total_cost : std::clamp(large_task, share(16), share(4));
}

} // namespace

void Layout::build(const Shape & shape, const Batch & batch) {
    sequences_.read(shape, batch);
    cut_into_tiles(shape);

    int64_t total_cost = 0;
    for (const Task & tile : tiles_) {
        total_cost += cost_of(shape, tile);
    }
    const int64_t target = std::max<int64_t>(1, target_cost(total_cost, shape.threads));
    work_.clear();
    first_parts_.resize(members_.size());
    states_.assign(shape.queries, {});
    for (const Task & tile : tiles_) {
        const int64_t pieces = ceil_div(cost_of(shape, tile), target);
        if (shape.exact) {
            cut_exactly(shape, tile, total_cost);
        } else {
            cut_evenly(shape, tile, pieces);
        }
        share_out(shape, tile, pieces);
    }
    std::sort(work_.begin(), work_.end(), [](const Work & a, const Work & b) {
        return std::tie(b.cost, a.task.queries, a.task.head_begin, a.part) <
               std::tie(a.cost, b.task.queries, b.task.head_begin, b.part);
    });

    waiting_states_ = 0;
    for (States & states : states_) {
        states.first = waiting_states_;
        waiting_states_ += states.count > 1 ? states.count : 0;
    }
}

void Layout::cut_into_tiles(const Shape & shape) {
    members_.clear();
    std::vector<size_t> ends;
    const SharingLimits limits = {tile_queries(shape) / 2, sharing_states(shape), shape.exact};
    for (const Segment & segment : find_segments(sequences_, limits)) {
        const auto first = static_cast<ptrdiff_t>(members_.size());
        for_each_member(segment, [&](const Query & member) { members_.push_back(member); });
        std::sort(members_.begin() + first, members_.end(), [](const Query & a, const Query & b) {
            return std::tie(a.position, a.row) < std::tie(b.position, b.row);
        });
        ends.push_back(members_.size());
    }
    // Those that see no key still need their zeros.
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

// A wide task takes one head, so that its rows stay in the cache. A narrow one keeps its heads together for as long as
// the keys can be split instead, because the heads of a slot lie side by side in memory.
void Layout::cut_evenly(const Shape & shape, const Task & tile, int64_t pieces) {
    const int32_t keys = tile.key_end - tile.key_begin;
    const int64_t wanted = is_wide(shape, tile) ? ceil_div<int64_t>(pieces, shape.kv_heads) : pieces;
    const int64_t parts = std::clamp<int64_t>(wanted, 1, std::max(1, keys / min_part_keys));
    const int64_t units = ceil_div(keys, part_alignment);
    cuts_.clear();
    for (int64_t part = 0; part <= parts; ++part) {
        cuts_.push_back(tile.key_begin + std::min(keys, static_cast<int32_t>(units * part / parts * part_alignment)));
    }
}

// A wide task can fold the parts by itself, if its queries have no earlier ones and the threads have enough to share.
void Layout::cut_exactly(const Shape & shape, const Task & tile, int64_t total_cost) {
    const auto is_first = [&](const Query & query) { return states_of(query).count == 0; };
    const bool stays_whole =
        is_wide(shape, tile) && std::all_of(tile.queries, tile.queries + tile.query_count, is_first) &&
        (shape.threads == 1 || cost_of(shape, tile) / shape.kv_heads * 4 * shape.threads <= total_cost);
    cuts_.assign(1, tile.key_begin);
    do {
        const int32_t part_end = exact_part_begin(cuts_.back()) + exact_part_keys(cuts_.back());
        cuts_.push_back(stays_whole ? tile.key_end : std::min(part_end, tile.key_end));
    } while (cuts_.back() < tile.key_end);
}

void Layout::share_out(const Shape & shape, const Task & tile, int64_t pieces) {
    const auto parts = static_cast<int32_t>(cuts_.size() - 1);
    const int64_t head_groups =
        is_wide(shape, tile) ? shape.kv_heads : std::min<int64_t>(shape.kv_heads, ceil_div<int64_t>(pieces, parts));
    for (int32_t part = 0; part < parts; ++part) {
        Task task = tile;
        task.key_begin = cuts_[part];
        task.key_end = cuts_[part + 1];
        const Cursor first = sequences_.seek(task.queries->sequence, task.key_begin);
        task.run = first.run;
        task.run_offset = first.offset;
        for (int64_t heads = 0; heads < head_groups; ++heads) {
            task.head_begin = static_cast<int32_t>(shape.kv_heads * heads / head_groups);
            task.head_end = static_cast<int32_t>(shape.kv_heads * (heads + 1) / head_groups);
            work_.push_back({task, part, cost_of(shape, task)});
        }
    }
    for (const Query * member = tile.queries; member < tile.queries + tile.query_count; ++member) {
        int32_t & count = states_[member->row].count;
        first_parts_[member - members_.data()] = count;
        count += parts;
    }
}

} // namespace ggml_paged
