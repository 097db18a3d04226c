// The order in which a narrow task reads its keys.
//
// A core gets the memory's full speed only from several streams at once, each in a page of its own: then one waits for
// its page table while the others flow. So a chunk of keys is cut into 8 streams, as long as a usual block, and a step
// takes the next keys of each. The order depends on the keys' numbers alone, not on where they lie.
#pragma once

#include "cpp/attention/cpu/formats.h"
#include "cpp/attention/cpu/keys.h"

namespace ggml_paged::GGML_PAGED_ISA {

constexpr int streams = 8;
constexpr int stream_keys = 16;
constexpr int chunk_keys = streams * stream_keys;
constexpr int step_keys = lanes > streams ? lanes : streams;

using Chunk = Keys<chunk_keys>;

// A key's turn is its place in the order of reading. They come to whole steps.
inline int32_t turns_of(const Chunk & chunk) {
    return round_up(chunk.count, step_keys);
}

// Calls visit(turn, index in the chunk). An index may be past the chunk's count.
template <typename Visit>
GGML_PAGED_INLINE void for_each_turn(const Chunk & chunk, const Visit & visit) {
    const int32_t length = turns_of(chunk) / streams;
    for (int32_t i = 0; i < length; ++i) {
        GGML_PAGED_UNROLL
        for (int32_t stream = 0; stream < streams; ++stream) {
            visit(i * streams + stream, stream * length + i);
        }
    }
}

// Where a chunk's keys lie, in K or in V.
class Streams {
public:
    Streams(const Rows & rows, const Task & task) : rows_(rows), task_(task) {}

    void point_at(const Chunk & chunk) {
        const char * const first = address_of(rows_, 0, task_.head_begin);
        const size_t stride = rows_.slot_stride;
        turns_ = turns_of(chunk);
        for_each_turn(chunk, [&](int32_t turn, int32_t i) { at_[turn] = first + chunk.slots[i] * stride; });
    }

    const Rows & rows() const { return rows_; }
    int32_t turns() const { return turns_; }

    // The task's first head.
    Heads step(int32_t turn) const { return {at_ + turn, 0}; }

    // Call it at each turn of the pass before this one, which has `turns_left`.
    //
    // The processor's own prefetcher follows a stream better than requests do, once it has found it, so only the start
    // is requested. Streams of under a page are over before it finds them, and are requested whole.
    GGML_PAGED_INLINE void prefetch(int32_t turn, int32_t turns_left) const {
        constexpr size_t page_bytes = 4096;
        constexpr size_t start_bytes = 4 * line_bytes;
        if (stream_keys * rows_.slot_stride <= page_bytes) {
            request(turn, step_keys, span_of(rows_, task_));
        } else if (turns_left == 2 * step_keys) {
            request(0, streams, start_bytes);
        }
    }

private:
    // Inlined, or GCC drops the call as having no effect.
    GGML_PAGED_INLINE void request(int32_t turn, int32_t keys, size_t bytes) const {
        for (size_t offset = 0; turn < turns_ && offset < bytes; offset += line_bytes) {
            GGML_PAGED_UNROLL
            for (int32_t key = 0; key < keys; ++key) {
                __builtin_prefetch(at_[turn + key] + offset);
            }
        }
    }

    const Rows & rows_;
    const Task & task_;
    int32_t turns_ = 0;
    const char * at_[chunk_keys] = {};
};

} // namespace ggml_paged::GGML_PAGED_ISA
