// Reads, writes and copies the K and V data of a pool's blocks.
#pragma once

#include "cpp/cache/pool.h"
#include "ggml_paged/prefix.h"

#include <vector>

struct ggml_tensor;

namespace ggml_paged {

// Covers the tensors of all the layers of one KV cache, on whichever devices they are. No graph may be computing during
// a call.
class GGML_PAGED_API KvBlocks {
public:
    // Describes a copy of consecutive cells.
    struct Copy {
        int32_t from;
        int32_t to;
        int32_t cells;
    };

    // Adds a copy of one cell to the list, by extending the last entry if possible.
    static void add_copy(std::vector<Copy> & copies, int32_t from, int32_t to);

    // Each of `tensors` has a row for each cell. Each of `transposed` has a column for each cell, as V does without
    // flash attention.
    KvBlocks(std::vector<ggml_tensor *> tensors, std::vector<ggml_tensor *> transposed, int32_t block_size)
        : tensors_(std::move(tensors)), transposed_(std::move(transposed)), block_size_(block_size) {}

    int32_t block_size() const { return static_cast<int32_t>(block_size_); }
    bool contains(const ggml_tensor * tensor) const;
    void copy(const Copy & copy) const;

    // These three functions leave out the transposed tensors.
    size_t block_bytes() const;
    void read(int32_t block, void * to) const;
    void write(int32_t block, const void * from) const;

    // Returns the default swap parameters, with callbacks that read and write these blocks.
    ggml_paged_swap_params swap_params() const;

    // Gives the host memory of free blocks back to the operating system.
    void release_free_pages(const Pool & pool) const;

private:
    std::vector<ggml_tensor *> tensors_;
    std::vector<ggml_tensor *> transposed_;
    size_t block_size_;
};

} // namespace ggml_paged
