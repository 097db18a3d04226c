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

// How far ahead a stream is requested. From further, the lines of streams that lie a power of two apart evict each
// other.
constexpr size_t lead_bytes = 4 * line_bytes;

using Chunk = Keys<chunk_keys>;

// A key's turn is its place in the order of reading. They come to whole steps.
inline int32_t turns_of(const Chunk & chunk) {
    return round_up(chunk.span, step_keys);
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
        const size_t stride = rows_.cell_stride;
        turns_ = turns_of(chunk);
        for_each_turn(chunk, [&](int32_t turn, int32_t i) { at_[turn] = first + chunk.slots[i] * stride; });
    }

    const Rows & rows() const { return rows_; }
    int32_t turns() const { return turns_; }

    // The task's first head.
    Heads step(int32_t turn) const { return {at_ + turn, 0}; }

    // Requests the start of each stream, all at once so that their page tables are read side by side. The processor's
    // own prefetcher does better with the rest. It is inlined because GCC drops a call that does nothing else.
    GGML_PAGED_INLINE void prefetch() const {
        for (size_t offset = 0; turns_ > 0 && offset < lead_bytes; offset += line_bytes) {
            GGML_PAGED_UNROLL
            for (int32_t stream = 0; stream < streams; ++stream) {
                __builtin_prefetch(at_[stream] + offset);
            }
        }
    }

private:
    const Rows & rows_;
    const Task & task_;
    int32_t turns_ = 0;
    const char * at_[chunk_keys] = {};
};

} // namespace ggml_paged::GGML_PAGED_ISA
