#pragma once

#include "cpp/attention/gpu/device.h"
#include "ggml_paged/cuda.h"

#include <vector>

namespace ggml_paged::gpu {

// Copies and swaps the blocks of one card.
class Pool {
public:
    explicit Pool(const ggml_paged_cuda_pool_params & params);

    int32_t block_size() const { return launch_.block_size; }

    // Checks all of them before it launches any.
    void move(Moves::Kind kind, const std::vector<Moves::Move> & moves, void * stream);

private:
    void check(Moves::Kind kind, const std::vector<Moves::Move> & moves) const;

    int32_t card_;
    int32_t blocks_;
    int64_t host_blocks_;
    Memory tensors_;
    Memory host_{0, Memory::Kind::pinned};
    Moves launch_{};
};

} // namespace ggml_paged::gpu
