// Copies and swaps the KV that one CUDA GPU holds, with one launch for all its layers and for many blocks.
#pragma once

#include "cpp/attention/gpu/mover.h"

#include <deque>
#include <unordered_map>
#include <unordered_set>

namespace ggml_paged {

// Copies and writes are queued until `flush`, and a read also prefetches the blocks that `will_read` has named. The
// result is as if every call took effect at once, provided that `flush` precedes any other use of the tensors. No graph
// may be computing during a call. If a call throws, what was queued stays queued.
class GpuTransfers {
public:
    // A Range's `from_block` and `to_block` are cell numbers here, and its cells lie within one block of the pool.
    using Range = gpu::Moves::Move;

    // In the caller's buffer for `count` cells, a tensor's part starts after `count * offset` bytes.
    struct Tensor {
        gpu::PoolTensor cells;
        size_t offset;
    };

    GpuTransfers(int32_t device, std::vector<Tensor> tensors, int32_t blocks, int32_t block_size);

    void copy(const std::vector<Range> & ranges);
    void write(const std::vector<Range> & ranges, size_t count, const char * from);
    void read(const std::vector<Range> & ranges, size_t count, char * to);
    void will_read(const std::vector<int32_t> & blocks) { upcoming_.assign(blocks.begin(), blocks.end()); }

    void flush();

    // Drops the queued copies and writes, and the prefetched blocks.
    void discard() noexcept;

private:
    void pin_staging();
    void prepare_to_write(const std::vector<Range> & ranges);
    void launch_queued();
    void clear_queue() noexcept;
    void fetch(const Range * first, const Range * last);

    std::vector<Tensor> tensors_;
    int32_t block_size_;
    int32_t staging_cells_; // The pinned memory has this many cells for writes, and then as many for reads.
    gpu::Mover mover_;

    std::vector<Range> copies_;
    std::vector<Range> writes_;
    int32_t staged_for_writes_ = 0;
    std::unordered_set<int32_t> sources_; // The queued moves read these blocks.
    std::unordered_set<int32_t> targets_; // The queued moves write these blocks.

    std::deque<int32_t> upcoming_;
    std::unordered_map<int32_t, int32_t> fetched_; // [block]: its first cell in the pinned memory
};

} // namespace ggml_paged
