#include "cpp/attention/segments.h"

#include <algorithm>
#include <tuple>

namespace ggml_paged {
namespace {

// What one more state costs a query, to write and to merge, as a number of keys read.
constexpr int64_t state_cost = 32;

struct Walker {
    Reader reader;
    Cursor cursor;
    int32_t length;
};

// Readers that agree on every key before `key`. Those from `begin` on are in no segment yet.
struct Group {
    std::vector<Walker> walkers;
    int32_t begin;
    int32_t key;
    int64_t reread; // keys that are read again since `begin`, for those who have left the group

    int64_t queries() const {
        int64_t count = 0;
        for (const Walker & walker : walkers) {
            count += walker.reader.query_count;
        }
        return count;
    }

    std::pair<int32_t, int32_t> next_key(const Walker & walker) const {
        return key < walker.length ? std::pair(walker.cursor.slot(), walker.cursor.position()) : std::pair(-1, -1);
    }
};

// Run by run, so the cost does not grow with the number of keys.
void walk_while_agreed(Group & group) {
    while (group.key < group.walkers[0].length) {
        int32_t step = INT32_MAX;
        for (const Walker & walker : group.walkers) {
            if (group.next_key(walker) != group.next_key(group.walkers[0])) {
                return;
            }
            step = std::min(step, walker.cursor.left_in_run());
        }
        for (Walker & walker : group.walkers) {
            walker.cursor.advance(step);
        }
        group.key += step;
    }
}

// By the next key. The largest comes last, and ties go by sequence.
std::vector<Group> branches_of(const Group & group) {
    std::vector<Walker> walkers = group.walkers;
    std::sort(walkers.begin(), walkers.end(), [&](const Walker & a, const Walker & b) {
        return std::pair(group.next_key(a), a.reader.queries) < std::pair(group.next_key(b), b.reader.queries);
    });
    std::vector<Group> branches;
    for (const Walker & walker : walkers) {
        if (branches.empty() || group.next_key(walker) != group.next_key(branches.back().walkers[0])) {
            branches.push_back({{}, group.begin, group.key, 0});
        }
        branches.back().walkers.push_back(walker);
    }
    std::sort(branches.begin(), branches.end(), [](const Group & a, const Group & b) {
        return std::pair(a.walkers.size(), a.walkers[0].reader.queries) <
               std::pair(b.walkers.size(), b.walkers[0].reader.queries);
    });
    return branches;
}

class Finder {
public:
    explicit Finder(const SharingLimits & limits) : states_left_(limits.extra_states), exact_(limits.exact_parts) {}

    void add_alone(const Walker & walker, int32_t begin) {
        segments_.push_back({{walker.reader}, begin, walker.length});
    }

    void add_tree(Group root) {
        open_.push_back(std::move(root));
        while (!open_.empty()) {
            Group group = std::move(open_.back());
            open_.pop_back();
            follow(group);
        }
    }

    std::vector<Segment> take() {
        std::sort(segments_.begin(), segments_.end(), [](const Segment & a, const Segment & b) {
            return std::tie(a.readers[0].queries, a.key_begin, a.key_end) <
                   std::tie(b.readers[0].queries, b.key_begin, b.key_end);
        });
        return std::move(segments_);
    }

private:
    void add(const Group & group, int32_t end) {
        Segment segment{{}, group.begin, end};
        for (const Walker & walker : group.walkers) {
            segment.readers.push_back(walker.reader);
        }
        segments_.push_back(std::move(segment));
    }

    // Where a group branches, either its keys so far become a segment, at the price of a state for each query, or each
    // branch reads them for itself. It pays the first price once the second has come to as much.
    void follow(Group & group) {
        const int64_t queries = group.queries();
        if (group.walkers.size() == 1 || (group.key > 0 && queries > states_left_)) {
            for (const Walker & walker : group.walkers) {
                add_alone(walker, group.begin);
            }
            return;
        }
        walk_while_agreed(group);
        std::vector<Group> branches = branches_of(group);
        if (branches.size() == 1) { // all have ended
            add(group, group.key);
            return;
        }
        const int32_t end = exact_ ? exact_part_begin(group.key) : group.key;
        const int64_t reread = group.reread + static_cast<int64_t>(branches.size() - 1) * (end - group.begin);
        if (reread >= state_cost * queries && queries <= states_left_) {
            add(group, end);
            states_left_ -= queries;
            for (Group & branch : branches) {
                branch.begin = end;
            }
        } else {
            branches.back().reread = reread;
        }
        std::move(branches.begin(), branches.end(), std::back_inserter(open_));
    }

    int64_t states_left_;
    bool exact_;
    std::vector<Group> open_;
    std::vector<Segment> segments_;
};

} // namespace

std::vector<Segment> find_segments(const Sequences & sequences, const SharingLimits & limits) {
    Finder finder(limits);
    Group all{};
    const std::vector<Query> & queries = sequences.queries();
    for (size_t first = 0, last = 0; first < queries.size(); first = last) {
        const int32_t sequence = queries[first].sequence;
        while (last < queries.size() && queries[last].sequence == sequence) {
            ++last;
        }
        const Reader reader = {&queries[first], static_cast<int32_t>(last - first)};
        const Walker walker = {reader, sequences.seek(sequence, 0), sequences.length(sequence)};
        if (reader.query_count <= limits.reader_queries && sequences.first_key(sequence) == 0) {
            all.walkers.push_back(walker);
        } else {
            finder.add_alone(walker, 0);
        }
    }
    if (!all.walkers.empty()) {
        finder.add_tree(std::move(all));
    }
    return finder.take();
}

} // namespace ggml_paged
