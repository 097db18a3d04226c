// Walks a task's keys through its runs of cells, a fixed number of keys at a time, and prefetches the keys that come
// next.
#pragma once

#include "cpp/attention/cpu/kernels.h"
#include "cpp/simd/vector.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Keys holds the cells of consecutive keys of a sequence. After `count` keys the last cell repeats, so that a loop may
// round its length up and still read only cells that were written.
//
// In exact mode `first` is a multiple of `size`, and the task's first cell stands in for any keys before the task's.
template <int size>
struct Keys {
    int32_t first; // the first key's number in its sequence
    int32_t count;
    int32_t span; // the number of keys to compute: `count`, or `size` in exact mode
    int32_t cells[size];
    int32_t positions[size];
};

class KeyCursor {
public:
    KeyCursor(const Task & task, bool exact)
        : run_(task.run), offset_(task.run_offset), next_(task.key_begin), end_(task.key_end), exact_(exact) {}

    // Fills `keys` with the task's next keys. Sets `keys.count` to 0 if none are left.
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
            const int32_t cell = run_->slot + offset_;
            const int32_t position = run_->position + offset_;
            for (int32_t i = 0; i < length; ++i) {
                keys.cells[taken + i] = cell + i;
                keys.positions[taken + i] = position + i;
            }
            taken += length;
            offset_ += length;
        }
        for (int32_t i = 0; i < lead; ++i) {
            keys.cells[i] = keys.cells[lead];
            keys.positions[i] = 0;
        }
        for (int32_t i = keys.count; i > 0 && i < size; ++i) {
            keys.cells[i] = keys.cells[keys.count - 1];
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

// Calls visit(keys, the next keys) for the task's keys in order, `size` keys at a time.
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

inline const char * address_of(const Rows & rows, int32_t cell, int32_t kv_head) {
    return rows.data + cell * rows.cell_stride + kv_head * rows.head_stride;
}

// Prefetches one KV head of the next keys while the current keys are computed, because the hardware cannot guess where
// the next block lies. It goes in address order through both halves of the keys at once, which measured faster than one
// stream or four. Call advance() often and for few lines, since a burst of prefetches stalls the arithmetic.
class Prefetcher {
public:
    template <int size>
    Prefetcher(const Rows & rows, const Task & task, const Keys<size> & keys)
        : base_(address_of(rows, 0, task.head_begin)), cell_stride_(rows.cell_stride), head_bytes_(rows.head_bytes),
          next_cell_(keys.cells), half_(keys.count > 0 ? size / 2 : 0), cells_left_(half_), offset_(head_bytes_) {}

    size_t pairs() const { return half_ * ceil_div(head_bytes_, line_bytes); }

    // Prefetches a cache line from each half of the keys, `pairs` times.
    void advance(size_t pairs) {
        for (; pairs > 0; --pairs, offset_ += line_bytes) {
            if (GGML_PAGED_UNLIKELY(offset_ >= head_bytes_)) {
                if (cells_left_ == 0) {
                    return;
                }
                first_ = base_ + next_cell_[0] * cell_stride_;
                second_ = base_ + next_cell_[half_] * cell_stride_;
                ++next_cell_;
                --cells_left_;
                offset_ = 0;
            }
            GGML_PAGED_PREFETCH_TO_L2(first_ + offset_);
            GGML_PAGED_PREFETCH_TO_L2(second_ + offset_);
        }
    }

private:
    const char * base_;
    size_t cell_stride_;
    size_t head_bytes_;
    const int32_t * next_cell_;
    size_t half_;
    size_t cells_left_;
    size_t offset_;
    const char * first_ = nullptr;
    const char * second_ = nullptr;
};

} // namespace ggml_paged::GGML_PAGED_ISA
