// The order in which a decode task reads its keys.
//
// A core reaches the memory's full bandwidth only by reading several streams at once, each in a different page: while
// one stream waits for its page table, the others keep flowing. So a chunk of keys is divided into 8 streams, each as
// long as a default block, and a step takes the next keys of every stream. The order depends only on the keys' numbers,
// and not on where the keys lie.
#pragma once

#include "cpp/attention/cpu/formats.h"
#include "cpp/attention/cpu/keys.h"

namespace ggml_paged::GGML_PAGED_ISA {

constexpr int streams = 8;
constexpr int stream_keys = 16;
constexpr int chunk_keys = streams * stream_keys;
constexpr int step_keys = lanes > streams ? lanes : streams;

// Each stream is prefetched this far ahead. With a longer lead, the lines of streams that lie a power of two apart
// evict each other.
constexpr size_t lead_bytes = 4 * line_bytes;

using Chunk = Keys<chunk_keys>;

// Returns how many keys are read for the chunk, which is always a whole number of steps.
inline int32_t reads_of(const Chunk & chunk) {
    return round_up(chunk.span, step_keys);
}

// Calls visit(read index, index in the chunk) for each key, where the read index is the key's place in the order of
// reading. An index in the chunk may exceed the chunk's count.
template <typename Visit>
GGML_PAGED_INLINE void for_each_read(const Chunk & chunk, const Visit & visit) {
    const int32_t length = reads_of(chunk) / streams;
    for (int32_t i = 0; i < length; ++i) {
        GGML_PAGED_UNROLL
        for (int32_t stream = 0; stream < streams; ++stream) {
            visit(i * streams + stream, stream * length + i);
        }
    }
}

// Streams holds the addresses of a chunk's keys, in K or in V, in the order of reading.
class Streams {
public:
    Streams(const Rows & rows, const Task & task) : rows_(rows), task_(task) {}

    void point_at(const Chunk & chunk) {
        const char * const first = address_of(rows_, 0, task_.head_begin);
        const size_t stride = rows_.cell_stride;
        reads_ = reads_of(chunk);
        for_each_read(chunk, [&](int32_t read_index, int32_t i) { at_[read_index] = first + chunk.cells[i] * stride; });
    }

    const Rows & rows() const { return rows_; }
    int32_t reads() const { return reads_; }

    // Returns the task's first KV head, for the keys of the step that starts at `read_index`.
    Heads step(int32_t read_index) const { return {at_ + read_index, 0}; }

    // Prefetches the start of every stream at once, so that their page tables are read in parallel. The CPU's own
    // prefetcher does better with the rest. The function must be inlined, because GCC drops a call that only
    // prefetches.
    GGML_PAGED_INLINE void prefetch() const {
        for (size_t offset = 0; reads_ > 0 && offset < lead_bytes; offset += line_bytes) {
            GGML_PAGED_UNROLL
            for (int32_t stream = 0; stream < streams; ++stream) {
                GGML_PAGED_PREFETCH(at_[stream] + offset);
            }
        }
    }

private:
    const Rows & rows_;
    const Task & task_;
    int32_t reads_ = 0;
    const char * at_[chunk_keys] = {};
};

} // namespace ggml_paged::GGML_PAGED_ISA
