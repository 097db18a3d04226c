// Implements the C API's ggml_paged_cuda_pool: copy-on-write and swap for a KV cache in GPU memory.
#pragma once

#include "cpp/attention/gpu/mover.h"
#include "ggml_paged/cuda.h"

#include <vector>

namespace ggml_paged::gpu {

// Copies and swaps the KV blocks of one GPU. It owns the pinned host memory, but not the KV tensors.
class Pool {
public:
    explicit Pool(const ggml_paged_cuda_pool_params & params);

    int32_t block_size() const { return mover_.block_size(); }

    // Checks every move before it launches any, so a refused call changes nothing.
    void move(Moves::Kind kind, const std::vector<Moves::Move> & moves, void * stream);

private:
    void check(Moves::Kind kind, const std::vector<Moves::Move> & moves) const;

    int32_t blocks_;
    int64_t host_blocks_;
    Mover mover_;
};

} // namespace ggml_paged::gpu
