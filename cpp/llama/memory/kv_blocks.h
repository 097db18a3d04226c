#pragma once

#include "cpp/cache/pool.h"
#include "ggml_paged/prefix.h"

#include <vector>

struct ggml_tensor;

namespace ggml_paged {

// The bytes of a pool's blocks, in all layers and wherever they lie. No graph may be computing meanwhile.
class GGML_PAGED_API KvBlocks {
public:
    // Of consecutive slots.
    struct Copy {
        int32_t from;
        int32_t to;
        int32_t cells;
    };

    // Adds one slot to the list, as part of its last entry if it can.
    static void add_copy(std::vector<Copy> & copies, int32_t from, int32_t to);

    // Each of `tensors` has a row for each slot. Each of `transposed`, which is V without flash attention, has a
    // column.
    KvBlocks(std::vector<ggml_tensor *> tensors, std::vector<ggml_tensor *> transposed, int32_t block_size)
        : tensors_(std::move(tensors)), transposed_(std::move(transposed)), block_size_(block_size) {}

    int32_t block_size() const { return static_cast<int32_t>(block_size_); }
    bool holds(const ggml_tensor * tensor) const;
    void copy(const Copy & copy) const;

    // These three leave out what is transposed.
    size_t block_bytes() const;
    void read(int32_t block, void * to) const;
    void write(int32_t block, const void * from) const;

    // The defaults, with the means to copy these blocks.
    ggml_paged_swap_params swap_params() const;

    // Returns the pages of free blocks to the system.
    void give_back(const Pool & pool) const;

private:
    std::vector<ggml_tensor *> tensors_;
    std::vector<ggml_tensor *> transposed_;
    size_t block_size_;
};

} // namespace ggml_paged
