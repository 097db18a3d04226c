#pragma once

#include "cpp/cache/pool.h"

#include <vector>

struct ggml_tensor;

namespace ggml_paged {

// The bytes of a pool's blocks, in all layers and wherever they lie. No graph may be computing meanwhile.
class GGML_PAGED_API KvBlocks {
public:
    // Each tensor has a row for each slot.
    KvBlocks(std::vector<ggml_tensor *> tensors, int32_t block_size)
        : tensors_(std::move(tensors)), block_size_(block_size) {}

    size_t block_bytes() const;
    void read(int32_t block, void * to) const;
    void write(int32_t block, const void * from) const;
    void copy(int32_t from_block, int32_t to_block) const;

    // Returns the pages of free blocks to the system.
    void give_back(const Pool & pool) const;

private:
    std::vector<ggml_tensor *> tensors_;
    size_t block_size_;
};

} // namespace ggml_paged
