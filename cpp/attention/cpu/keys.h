// Walks a task's keys.
#pragma once

#include "cpp/attention/cpu/base.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Consecutive keys of a sequence, wherever they lie. Past `count` the last one repeats, so that a loop may round its
// length up and still read only what was written.
//
// In exact mode they start on a multiple of `size`, with the task's first key in the place of any before it.
template <int size>
struct Keys {
    int32_t first; // its number in the sequence
    int32_t count;
    int32_t span; // how many to compute: `count`, but `size` in exact mode
    int32_t slots[size];
    int32_t positions[size];
};

class KeyCursor {
public:
    KeyCursor(const Task & task, bool exact)
        : run_(task.run), offset_(task.run_offset), next_(task.key_begin), end_(task.key_end), exact_(exact) {}

    // `keys.count` is 0 at the end.
    template <int size>
    void take(Keys<size> & keys) {
        const bool whole = exact_ && next_ < end_;
        const int32_t lead = whole ? next_ % size : 0;
        keys.first = next_ - lead;
        keys.count = smaller(size, end_ - keys.first);
        keys.span = whole ? size : keys.count;
        next_ = keys.first + keys.count;
        for (int32_t taken = lead; taken < keys.count;) {
            if (offset_ == run_->length) {
                ++run_;
                offset_ = 0;
            }
            const int32_t length = smaller(keys.count - taken, run_->length - offset_);
            const int32_t slot = run_->slot + offset_;
            const int32_t position = run_->position + offset_;
            for (int32_t i = 0; i < length; ++i) {
                keys.slots[taken + i] = slot + i;
                keys.positions[taken + i] = position + i;
            }
            taken += length;
            offset_ += length;
        }
        for (int32_t i = 0; i < lead; ++i) {
            keys.slots[i] = keys.slots[lead];
            keys.positions[i] = 0;
        }
        for (int32_t i = keys.count; i > 0 && i < size; ++i) {
            keys.slots[i] = keys.slots[keys.count - 1];
            keys.positions[i] = 0;
        }
    }

private:
    const ggml_paged_run * run_;
    int32_t offset_;
    int32_t next_;
    int32_t end_;
    bool exact_;
};

// Calls visit(keys, the keys after them) for each `size` of the task's keys in turn.
template <int size, typename Visit>
void for_each_keys(const Shape & shape, const Task & task, const Visit & visit) {
    KeyCursor cursor(task, shape.exact);
    Keys<size> keys[2];
    cursor.take(keys[0]);
    for (int now = 0; keys[now].count > 0; now ^= 1) {
        cursor.take(keys[now ^ 1]);
        visit(keys[now], keys[now ^ 1]);
    }
}

inline const char * address_of(const Rows & rows, int32_t slot, int32_t kv_head) {
    return rows.data + slot * rows.cell_stride + kv_head * rows.head_stride;
}

} // namespace ggml_paged::GGML_PAGED_ISA
