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

// A block takes this many keys in one step.
constexpr int32_t part_alignment = 64;

int32_t rows_of_task(const Shape & shape) {
    return task_rows(std::max(shape.k_dim, shape.v_dim));
}

int32_t tile_queries(const Shape & shape, const Grid & grid) {
    return rows_of_task(shape) / grid.slice_heads;
}

class Words {
public:
    int32_t size() const { return static_cast<int32_t>(words_.size()); }

    template <typename T>
    int32_t make_room(size_t count) {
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
        const int32_t at = make_room<T>(1);
        put(at, value);
        return at;
    }

    std::vector<int32_t> take() { return std::move(words_); }

private:
    std::vector<int32_t> words_;
};

// The members of one task, with all the keys that they have in a segment.
struct Tile {
    std::vector<Member> members;
    Task task;
    int32_t parts;
};

// The unit of cost is one key. A task of few rows waits for the memory, and a full one for the tensor cores, for about
// as long a key. What grows with the rows is loading q and writing the result.
class Lanes {
public:
    struct Part {
        size_t tile;
        int32_t part;
        int32_t key_begin;
        int32_t key_end;
    };

    // Lays the tiles end to end and cuts the line into equal shares, so there are fewer cuts than lanes.
    Lanes(const Grid & grid, std::vector<Tile> & tiles) : grid_(grid), lanes_(grid.lanes) {
        for (const Tile & tile : tiles) {
            cost_left_ += tile.task.key_end - tile.task.key_begin + overhead(tile);
        }
        for (size_t i = 0; i < tiles.size(); ++i) {
            deal(i, tiles[i]);
        }
    }

    const std::vector<Part> & operator[](int32_t lane) const { return lanes_[lane]; }

private:
    int32_t rows(const Tile & tile) const { return static_cast<int32_t>(tile.members.size()) * grid_.slice_heads; }
    int32_t overhead(const Tile & tile) const { return 32 + rows(tile); }
    bool in_last_lane() const { return lane_ + 1 == grid_.lanes; }

    void deal(size_t index, Tile & tile) {
        for (int32_t key = tile.task.key_begin; key < tile.task.key_end;) {
            if (lanes_[lane_].empty()) {
                room_ = ceil_div<int64_t>(cost_left_, grid_.lanes - lane_) + overhead(tile);
            }
            const int32_t left = tile.task.key_end - key;
            const int32_t keys = keys_to_take(tile, left);
            if (keys > 0) {
                lanes_[lane_].push_back({index, tile.parts++, key, key + keys});
                key += keys;
                room_ -= keys + overhead(tile);
                cost_left_ -= keys + (keys == left ? overhead(tile) : 0);
            }
            if (keys < left) {
                ++lane_;
            }
        }
    }

    // 0 leaves them to the next lane.
    int32_t keys_to_take(const Tile & tile, int32_t left) const {
        const int64_t fit = (room_ - overhead(tile) + part_alignment / 2) / part_alignment * part_alignment;
        if (in_last_lane() || fit >= left) {
            return left;
        }
        const int32_t worth_a_part = round_up(std::max(128, 2 * rows(tile)), part_alignment);
        if (!lanes_[lane_].empty() && fit < std::min(worth_a_part, left)) {
            return 0;
        }
        const int32_t keys = std::max(static_cast<int32_t>(fit), worth_a_part);
        return left - keys < worth_a_part / 2 ? left : keys;
    }

    const Grid & grid_;
    std::vector<std::vector<Part>> lanes_;
    int32_t lane_ = 0;
    int64_t room_ = 0; // in the present lane
    int64_t cost_left_ = 0;
};

class Writer {
public:
    Writer(const Shape & shape, const Grid & grid, const Sequences & sequences)
        : shape_(shape), grid_(grid), sequences_(sequences) {}

    std::vector<int32_t> write() {
        words_.make_room<Header>(1);
        words_.make_room<Task>(grid_.lanes);
        for (const Segment & segment :
             find_segments(sequences_, {tile_queries(shape_, grid_) / 2, sharing_states(shape_)})) {
            add_segment(segment);
        }
        const Lanes lanes(grid_, tiles_);
        write_members(write_merges());
        for (int32_t lane = 0; lane < grid_.lanes; ++lane) {
            write_lane(first_task_at(lane), lanes[lane]);
        }
        return words_.take();
    }

private:
    // Only the keys that some query sees get pages, which matters under a window.
    void add_segment(const Segment & segment) {
        std::vector<Member> members;
        int32_t begin = segment.key_end;
        int32_t end = segment.key_begin;
        for_each_member(segment, [&](const Query & query) {
            members.push_back({query.row, query.position, query.key_begin, query.key_end, no_state});
            begin = std::min(begin, query.key_begin);
            end = std::max(end, query.key_end);
        });
        if (members.empty()) {
            return;
        }
        const int32_t pages_at = write_pages(sequences_.seek(segment.readers[0].queries->sequence, begin), end - begin);
        for (size_t i = 0; i < members.size(); ++i) {
            if (i % tile_queries(shape_, grid_) == 0) {
                tiles_.push_back({{}, {0, 0, pages_at, INT32_MAX, 0, 0, INT32_MAX, 0, 0}, 0});
            }
            members[i].key_begin -= begin;
            members[i].key_end -= begin;
            join(tiles_.back(), members[i]);
        }
    }

    static void join(Tile & tile, const Member & member) {
        tile.members.push_back(member);
        Task & task = tile.task;
        ++task.members;
        task.key_begin = std::min(task.key_begin, member.key_begin);
        task.key_end = std::max(task.key_end, member.key_end);
        task.clear_begin = std::max(task.clear_begin, member.key_begin);
        task.clear_end = std::min(task.clear_end, member.key_end);
    }

    int32_t write_pages(Cursor cursor, int32_t keys) {
        const int32_t pages_at = words_.make_room<Key>(ceil_div(keys, page_keys));
        for (int32_t at = pages_at; keys > 0; at += words_of<Key>, keys -= page_keys) {
            words_.put(at, next_page(cursor, std::min(keys, page_keys)));
        }
        return pages_at;
    }

    Key next_page(Cursor & cursor, int32_t keys) {
        const Key first = {cursor.slot(), cursor.position()};
        if (cursor.left_in_run() >= keys) {
            cursor.advance(keys);
            return first;
        }
        std::array<Key, page_keys> listed{};
        for (int32_t i = 0; i < keys; ++i, cursor.advance(1)) {
            listed[i] = {cursor.slot(), cursor.position()};
        }
        return {~words_.add(listed), 0};
    }

    // Returns each query's first state.
    std::vector<int32_t> write_merges() {
        std::vector<int32_t> tasks_of(shape_.queries);
        for (const Tile & tile : tiles_) {
            for (const Member & member : tile.members) {
                tasks_of[member.row] += tile.parts;
            }
        }
        Header header = {words_.size(), 0, 0};
        std::vector<int32_t> first_states(shape_.queries, no_state);
        int32_t states = 0;
        for (int32_t row = 0; row < shape_.queries; ++row) {
            if (tasks_of[row] != 1) {
                words_.add(Merge{row, states, tasks_of[row]});
                ++header.merges;
                header.most_states = std::max(header.most_states, tasks_of[row]);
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

    void write_members(std::vector<int32_t> next_states) {
        for (Tile & tile : tiles_) {
            tile.task.members_at = words_.size();
            for (Member member : tile.members) {
                member.state = next_states[member.row];
                next_states[member.row] += tile.parts;
                words_.add(member);
            }
        }
    }

    void write_lane(int32_t at, const std::vector<Lanes::Part> & parts) {
        for (const Lanes::Part & part : parts) {
            Task task = tiles_[part.tile].task;
            task.part = part.part;
            task.key_begin = part.key_begin;
            task.key_end = part.key_end;
            task.clear_end = std::min(task.clear_end, part.key_end);
            task.next_at = &part == &parts.back() ? 0 : words_.make_room<Task>(1);
            words_.put(at, task);
            at = task.next_at;
        }
    }

    const Shape & shape_;
    const Grid & grid_;
    const Sequences & sequences_;
    Words words_;
    std::vector<Tile> tiles_;
};

} // namespace

Grid grid_for(const Shape & shape, int32_t multiprocessors) {
    Grid grid{};
    grid.queries = shape.queries;
    grid.heads = shape.heads;
    grid.kv_heads = shape.kv_heads;
    grid.group = shape.group;
    grid.slices = ceil_div(shape.group, rows_of_task(shape));
    grid.slice_heads = ceil_div(shape.group, grid.slices);
    grid.lanes = std::max(1, resident_blocks * multiprocessors / (grid.kv_heads * grid.slices));

    // Each cut gives a tile's queries one more state. A query that has any extra one also needs its first.
    const int32_t extra = sharing_states(shape) + (grid.lanes - 1) * std::min(shape.queries, tile_queries(shape, grid));
    grid.states = extra + std::min(extra, shape.queries);
    return grid;
}

std::vector<int32_t> write_tables(const Shape & shape, const Grid & grid, const Sequences & sequences) {
    return Writer(shape, grid, sequences).write();
}

} // namespace ggml_paged::gpu
