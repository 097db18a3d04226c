// Launches the kernel that copies and swaps KV, in all the layers of one GPU at once.
#pragma once

#include "cpp/attention/gpu/device.h"

#include <vector>

namespace ggml_paged::gpu {

// Owns the kernel's list of tensors and the pinned host memory, but not the KV. The caller must validate the moves.
class GGML_PAGED_CLASS_API Mover {
public:
    // The tensors' `host` must be null. A move's blocks have `block_size` cells.
    Mover(int32_t device, std::vector<PoolTensor> tensors, int32_t block_size);

    int32_t block_size() const { return launch_.block_size; }

    // Gives each tensor this many blocks of host memory. Call it at most once, and before any swap.
    void pin_host_blocks(int64_t blocks);

    // Returns the host memory of tensor number `index`, or null if none is pinned.
    char * host(size_t index) const { return tensors_[index].host; }

    // Queues the moves on the stream, where they run in any order.
    void launch(Moves::Kind kind, const std::vector<Moves::Move> & moves, void * stream);
    void wait(void * stream) const;

private:
    void upload(const std::vector<PoolTensor> & tensors);

    int32_t device_;
    std::vector<PoolTensor> tensors_;
    Memory uploaded_tensors_;
    Memory host_{0, Memory::Kind::pinned};
    Moves launch_{};
};

} // namespace ggml_paged::gpu
