#include "cpp/attention/gpu/tables.h"

#include "cpp/attention/segments.h"
#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"
#include "cuda/tables.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace ggml_paged::gpu {
namespace {

// Split-K cuts off multiples of this many keys, because the kernels load 16, 32 or 64 keys at a time.
constexpr int32_t split_alignment = 64;

int32_t tile_queries(const Grid & grid) {
    return grid.task_rows / grid.slice_heads;
}

// Builds the tables' array of 32-bit words. `allocate` and `add` return the index of the new words.
class WordBuffer {
public:
    int32_t size() const { return static_cast<int32_t>(words_.size()); }

    template <typename T>
    int32_t allocate(size_t count) {
        const int32_t at = size();
        require_range(static_cast<int64_t>(at + count * words_of<T>), 0, INT32_MAX, "the length of the batch's tables");
        words_.resize(at + count * words_of<T>);
        return at;
    }

    template <typename T>
    void put(int32_t at, const T & value) {
        std::memcpy(&words_[at], &value, sizeof(T));
    }

    template <typename T>
    int32_t add(const T & value) {
        const int32_t at = allocate<T>(1);
        put(at, value);
        return at;
    }

    std::vector<int32_t> take() { return std::move(words_); }

private:
    std::vector<int32_t> words_;
};

// A tile is as many queries as fit one task, with all the keys that they see in one segment. Split-K turns a tile into
// one or more tasks.
struct Tile {
    std::vector<TaskQuery> queries;
    Task task;
    int32_t splits;
};

// Spreads the tiles over the grid's queues, and splits a tile where that evens out the load.
//
// Cost is counted in keys. A task of few rows is bound by memory and a full task by the tensor cores, and both take
// about the same time for a key. Only the overhead of loading q and writing the result grows with the rows.
class LoadBalancer {
public:
    struct Split {
        size_t tile;
        int32_t index; // among the tile's splits
        int32_t key_begin;
        int32_t key_end;
    };

    // Lays the tiles end to end and cuts them into equal shares, one for each queue, so there are fewer cuts than
    // queues. It also sets each tile's number of splits.
    LoadBalancer(const Grid & grid, std::vector<Tile> & tiles) : grid_(grid), queues_(grid.queues) {
        for (const Tile & tile : tiles) {
            cost_left_ += tile.task.key_end - tile.task.key_begin + overhead(tile);
        }
        for (size_t i = 0; i < tiles.size(); ++i) {
            assign(i, tiles[i]);
        }
    }

    const std::vector<Split> & operator[](int32_t queue) const { return queues_[queue]; }

private:
    int32_t rows(const Tile & tile) const { return static_cast<int32_t>(tile.queries.size()) * grid_.slice_heads; }
    int32_t overhead(const Tile & tile) const { return 32 + rows(tile); }
    bool in_last_queue() const { return queue_ + 1 == grid_.queues; }

    void assign(size_t index, Tile & tile) {
        for (int32_t key = tile.task.key_begin; key < tile.task.key_end;) {
            if (queues_[queue_].empty()) {
                budget_ = ceil_div<int64_t>(cost_left_, grid_.queues - queue_) + overhead(tile);
            }
            const int32_t left = tile.task.key_end - key;
            const int32_t keys = keys_to_take(tile, left);
            if (keys > 0) {
                queues_[queue_].push_back({index, tile.splits++, key, key + keys});
                key += keys;
                budget_ -= keys + overhead(tile);
                cost_left_ -= keys + (keys == left ? overhead(tile) : 0);
            }
            if (keys < left) {
                ++queue_;
            }
        }
    }

    // Returns how many of the tile's `left` remaining keys go to the current queue, which may be none.
    int32_t keys_to_take(const Tile & tile, int32_t left) const {
        const int64_t fit = (budget_ - overhead(tile) + split_alignment / 2) / split_alignment * split_alignment;
        if (in_last_queue() || fit >= left) {
            return left;
        }
        const int32_t min_split_keys = round_up(std::max(128, 2 * rows(tile)), split_alignment);
        if (!queues_[queue_].empty() && fit < std::min(min_split_keys, left)) {
            return 0;
        }
        const int32_t keys = std::max(static_cast<int32_t>(fit), min_split_keys);
        return left - keys < min_split_keys / 2 ? left : keys;
    }

    const Grid & grid_;
    std::vector<std::vector<Split>> queues_;
    int32_t queue_ = 0;
    int64_t budget_ = 0; // The current queue can still take this much cost.
    int64_t cost_left_ = 0;
};

class TableWriter {
public:
    TableWriter(const Shape & shape, const Grid & grid, const Sequences & sequences)
        : shape_(shape), grid_(grid), sequences_(sequences) {}

    std::vector<int32_t> write() {
        words_.allocate<Header>(1);
        words_.allocate<Task>(grid_.queues);
        for (const Segment & segment : find_segments(sequences_, {tile_queries(grid_) / 2, cascade_states(shape_)})) {
            add_segment(segment);
        }
        const LoadBalancer balancer(grid_, tiles_);
        write_queries(write_merges());
        for (int32_t queue = 0; queue < grid_.queues; ++queue) {
            write_queue(first_task_at(queue), balancer[queue]);
        }
        return words_.take();
    }

private:
    // Adds a segment's tiles. Pages are written only for keys that some query sees, so a sliding window needs few.
    void add_segment(const Segment & segment) {
        std::vector<TaskQuery> queries;
        int32_t begin = segment.key_end;
        int32_t end = segment.key_begin;
        for_each_member(segment, [&](const Query & query) {
            queries.push_back({query.row, query.position, query.key_begin, query.key_end, no_state});
            begin = std::min(begin, query.key_begin);
            end = std::max(end, query.key_end);
        });
        if (queries.empty()) {
            return;
        }
        const int32_t pages_at = write_pages(sequences_.seek(segment.readers[0].queries->sequence, begin), end - begin);
        for (size_t i = 0; i < queries.size(); ++i) {
            if (i % tile_queries(grid_) == 0) {
                tiles_.push_back({{}, {0, 0, pages_at, INT32_MAX, 0, 0, INT32_MAX, 0, 0}, 0});
            }
            queries[i].key_begin -= begin;
            queries[i].key_end -= begin;
            add_query(tiles_.back(), queries[i]);
        }
    }

    static void add_query(Tile & tile, const TaskQuery & query) {
        tile.queries.push_back(query);
        Task & task = tile.task;
        ++task.query_count;
        task.key_begin = std::min(task.key_begin, query.key_begin);
        task.key_end = std::max(task.key_end, query.key_end);
        task.unmasked_begin = std::max(task.unmasked_begin, query.key_begin);
        task.unmasked_end = std::min(task.unmasked_end, query.key_end);
    }

    int32_t write_pages(Cursor cursor, int32_t keys) {
        const int32_t pages_at = words_.allocate<Key>(ceil_div(keys, page_keys));
        for (int32_t at = pages_at; keys > 0; at += words_of<Key>, keys -= page_keys) {
            words_.put(at, next_page(cursor, std::min(keys, page_keys)));
        }
        return pages_at;
    }

    Key next_page(Cursor & cursor, int32_t keys) {
        const Key first = {cursor.cell(), cursor.position()};
        if (cursor.left_in_run() >= keys) {
            cursor.advance(keys);
            return first;
        }
        std::array<Key, page_keys> listed{};
        for (int32_t i = 0; i < keys; ++i, cursor.advance(1)) {
            listed[i] = {cursor.cell(), cursor.position()};
        }
        return {~words_.add(listed), 0};
    }

    // Writes the header and the Merge records. Returns the index of each query's first softmax state, or `no_state`.
    std::vector<int32_t> write_merges() {
        std::vector<int32_t> tasks_of(shape_.queries);
        for (const Tile & tile : tiles_) {
            for (const TaskQuery & query : tile.queries) {
                tasks_of[query.row] += tile.splits;
            }
        }
        Header header = {words_.size(), 0, 0};
        std::vector<int32_t> first_states(shape_.queries, no_state);
        int32_t states = 0;
        for (int32_t row = 0; row < shape_.queries; ++row) {
            if (tasks_of[row] != 1) {
                words_.add(Merge{row, states, tasks_of[row]});
                ++header.merges;
                header.max_states = std::max(header.max_states, tasks_of[row]);
                first_states[row] = states;
                states += tasks_of[row];
            }
        }
        if (states > grid_.states) {
            fail(GGML_PAGED_INTERNAL, "the batch needs ", states, " softmax states but the plan has ", grid_.states);
        }
        words_.put(0, header);
        return first_states;
    }

    void write_queries(std::vector<int32_t> next_states) {
        for (Tile & tile : tiles_) {
            tile.task.queries_at = words_.size();
            for (TaskQuery query : tile.queries) {
                query.state = next_states[query.row];
                next_states[query.row] += tile.splits;
                words_.add(query);
            }
        }
    }

    void write_queue(int32_t at, const std::vector<LoadBalancer::Split> & splits) {
        for (const LoadBalancer::Split & split : splits) {
            Task task = tiles_[split.tile].task;
            task.split = split.index;
            task.key_begin = split.key_begin;
            task.key_end = split.key_end;
            task.unmasked_end = std::min(task.unmasked_end, split.key_end);
            task.next_at = &split == &splits.back() ? 0 : words_.allocate<Task>(1);
            words_.put(at, task);
            at = task.next_at;
        }
    }

    const Shape & shape_;
    const Grid & grid_;
    const Sequences & sequences_;
    WordBuffer words_;
    std::vector<Tile> tiles_;
};

} // namespace

Grid grid_for(const Shape & shape, int32_t architecture, int32_t resident_blocks) {
    Grid grid{};
    grid.queries = shape.queries;
    grid.heads = shape.heads;
    grid.kv_heads = shape.kv_heads;
    grid.group = shape.group;
    grid.task_rows = task_rows(std::max(shape.k_dim, shape.v_dim), is_geforce_class(architecture));
    grid.slices = ceil_div(shape.group, grid.task_rows);
    grid.slice_heads = ceil_div(shape.group, grid.slices);
    grid.queues = std::max(1, resident_blocks / (grid.kv_heads * grid.slices));

    // Each cut between two queues gives one tile's queries an extra softmax state. A query that has any extra state
    // also needs a state for its first task.
    const int32_t extra = cascade_states(shape) + (grid.queues - 1) * std::min(shape.queries, tile_queries(grid));
    grid.states = extra + std::min(extra, shape.queries);
    return grid;
}

std::vector<int32_t> write_tables(const Shape & shape, const Grid & grid, const Sequences & sequences) {
    return TableWriter(shape, grid, sequences).write();
}

} // namespace ggml_paged::gpu
