#include "cpp/attention/segments.h"

#include "cpp/attention/exact_splits.h"

#include <algorithm>
#include <tuple>

namespace ggml_paged {
namespace {

// Writing and merging one more softmax state costs a query about as much as reading this many keys.
constexpr int64_t state_cost = 32;

// A Walker is a reader with a cursor at its next key.
struct Walker {
    Reader reader;
    Cursor cursor;
    int32_t length;
};

// The readers of a Group share every key before `key`. Their keys from `begin` on are in no segment yet.
struct Group {
    std::vector<Walker> walkers;
    int32_t begin;
    int32_t key;
    int64_t reread; // Readers that have left the group read this many of its keys again, from `begin` on.

    int64_t queries() const {
        int64_t count = 0;
        for (const Walker & walker : walkers) {
            count += walker.reader.query_count;
        }
        return count;
    }

    std::pair<int32_t, int32_t> next_key(const Walker & walker) const {
        return key < walker.length ? std::pair(walker.cursor.cell(), walker.cursor.position()) : std::pair(-1, -1);
    }
};

// Advances the group to the first key that its readers do not all share. It moves a run at a time, so the cost does not
// grow with the number of keys.
void skip_shared_keys(Group & group) {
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

// Divides the group by its readers' next keys. The largest branch comes last, and ties are ordered by sequence.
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
    explicit Finder(const CascadeLimits & limits) : states_left_(limits.extra_states), exact_(limits.exact_splits) {}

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

    // Where a group branches, there are two choices. Its keys so far can become a shared segment, which costs one more
    // state for each query, or each branch can read those keys for itself. The segment is made once the repeated reads
    // have come to cost as much as the states would.
    void follow(Group & group) {
        const int64_t queries = group.queries();
        if (group.walkers.size() == 1 || (group.key > 0 && queries > states_left_)) {
            for (const Walker & walker : group.walkers) {
                add_alone(walker, group.begin);
            }
            return;
        }
        skip_shared_keys(group);
        std::vector<Group> branches = branches_of(group);
        if (branches.size() == 1) { // Every reader has reached its last key.
            add(group, group.key);
            return;
        }
        const int32_t end = exact_ ? exact_split_begin(group.key) : group.key;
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

std::vector<Segment> find_segments(const Sequences & sequences, const CascadeLimits & limits) {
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
