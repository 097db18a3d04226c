// Walks a task's keys, and brings their K and V near.
#pragma once

#include "cpp/attention/cpu/base.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Consecutive keys of a sequence, wherever they lie. Past `count` the last one repeats, so that a loop may round its
// length up and still read only what was written.
template <int size>
struct Keys {
    int32_t first; // its number in the sequence
    int32_t count;
    int32_t slots[size];
    int32_t positions[size];
};

class KeyCursor {
public:
    explicit KeyCursor(const Task & task)
        : run_(task.run), offset_(task.run_offset), next_(task.key_begin), end_(task.key_end) {}

    // `keys.count` is 0 at the end.
    template <int size>
    void take(Keys<size> & keys) {
        keys.first = next_;
        keys.count = smaller(size, end_ - next_);
        next_ += keys.count;
        for (int32_t taken = 0; taken < keys.count;) {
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
};

// Calls visit(keys, the keys after them) for each `size` of the task's keys in turn.
template <int size, typename Visit>
void for_each_keys(const Task & task, const Visit & visit) {
    KeyCursor cursor(task);
    Keys<size> keys[2];
    cursor.take(keys[0]);
    for (int now = 0; keys[now].count > 0; now ^= 1) {
        cursor.take(keys[now ^ 1]);
        visit(keys[now], keys[now ^ 1]);
    }
}

inline const char * address_of(const Rows & rows, int32_t slot, int32_t kv_head) {
    return rows.data + slot * rows.slot_stride + kv_head * rows.head_stride;
}

// The bytes of a slot from the task's first head to its last.
inline size_t span_of(const Rows & rows, const Task & task) {
    return (task.head_end - task.head_begin - 1) * rows.head_stride + rows.head_bytes;
}

// Requests the next keys' memory while the current ones are computed: the hardware cannot guess where the next block
// lies. It goes in address order through the two halves of the keys at once, which measured faster than one stream or
// four. Call it often and for little, since a burst of requests stalls the arithmetic.
class Prefetcher {
public:
    template <int size>
    Prefetcher(const Rows & rows, const Task & task, const Keys<size> & keys)
        : base_(address_of(rows, 0, task.head_begin)), slot_stride_(rows.slot_stride), span_(span_of(rows, task)),
          next_slot_(keys.slots), half_(keys.count > 0 ? size / 2 : 0), slots_left_(half_), offset_(span_) {}

    size_t pairs() const { return half_ * ceil_div(span_, line_bytes); }

    // A line from each half, `pairs` times.
    void advance(size_t pairs) {
        for (; pairs > 0; --pairs, offset_ += line_bytes) {
            if (__builtin_expect(offset_ >= span_, 0) != 0) {
                if (slots_left_ == 0) {
                    return;
                }
                first_ = base_ + next_slot_[0] * slot_stride_;
                second_ = base_ + next_slot_[half_] * slot_stride_;
                ++next_slot_;
                --slots_left_;
                offset_ = 0;
            }
            __builtin_prefetch(first_ + offset_, 0, 2);
            __builtin_prefetch(second_ + offset_, 0, 2);
        }
    }

private:
    const char * base_;
    size_t slot_stride_;
    size_t span_; // of the task's heads in a slot
    const int32_t * next_slot_;
    size_t half_;
    size_t slots_left_;
    size_t offset_;
    const char * first_ = nullptr;
    const char * second_ = nullptr;
};

} // namespace ggml_paged::GGML_PAGED_ISA
