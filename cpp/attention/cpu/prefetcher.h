#pragma once

#include "cpp/attention/cpu/keys.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Requests one head of the next keys while the current ones are computed: the hardware cannot guess where the next
// block lies. It goes in address order through the two halves of the keys at once, which measured faster than one
// stream or four. Call it often and for little, since a burst of requests stalls the arithmetic.
class Prefetcher {
public:
    template <int size>
    Prefetcher(const Rows & rows, const Task & task, const Keys<size> & keys)
        : base_(address_of(rows, 0, task.head_begin)), cell_stride_(rows.cell_stride), head_bytes_(rows.head_bytes),
          next_slot_(keys.slots), half_(keys.count > 0 ? size / 2 : 0), slots_left_(half_), offset_(head_bytes_) {}

    size_t pairs() const { return half_ * ceil_div(head_bytes_, line_bytes); }

    // A line from each half, `pairs` times.
    void advance(size_t pairs) {
        for (; pairs > 0; --pairs, offset_ += line_bytes) {
            if (__builtin_expect(offset_ >= head_bytes_, 0) != 0) {
                if (slots_left_ == 0) {
                    return;
                }
                first_ = base_ + next_slot_[0] * cell_stride_;
                second_ = base_ + next_slot_[half_] * cell_stride_;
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
    size_t cell_stride_;
    size_t head_bytes_;
    const int32_t * next_slot_;
    size_t half_;
    size_t slots_left_;
    size_t offset_;
    const char * first_ = nullptr;
    const char * second_ = nullptr;
};

} // namespace ggml_paged::GGML_PAGED_ISA
