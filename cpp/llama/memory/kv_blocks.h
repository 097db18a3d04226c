// Reads, writes and copies the K and V data of a pool's blocks.
#pragma once

#include "cpp/cache/pool.h"
#include "cpp/common/export.h"
#include "ggml_paged/prefix.h"

#include <array>
#include <string>
#include <vector>

struct ggml_tensor;

namespace ggml_paged {

// Covers the tensors of all the layers of one KV cache, on whichever devices they are. No graph may be computing during
// a call.
class GGML_PAGED_CLASS_API KvBlocks {
public:
    // Describes a copy of consecutive cells.
    struct Copy {
        int32_t from;
        int32_t to;
        int32_t cells;
    };

    // Adds a copy of one cell to the list, by extending the last entry if possible.
    static void add_copy(std::vector<Copy> & copies, int32_t from, int32_t to);

    // Under M-RoPE, these are a token's position, row and column.
    using Coordinates = std::array<int32_t, 3>;

    // Each of `tensors` has a row for each cell. Each of `transposed` has a column for each cell, as V does without
    // flash attention. Under M-RoPE, `coordinate_cells` is the number of cells, and otherwise it is 0.
    KvBlocks(std::vector<ggml_tensor *> tensors, std::vector<ggml_tensor *> transposed, int32_t block_size,
             size_t coordinate_cells = 0)
        : tensors_(std::move(tensors)), transposed_(std::move(transposed)), block_size_(block_size),
          coordinates_(coordinate_cells) {}

    // Returns the content of a pool without layers. It lets a model that has only state use the store.
    static const KvBlocks & none();

    int32_t block_size() const { return static_cast<int32_t>(block_size_); }
    bool contains(const ggml_tensor * tensor) const;

    // Returns the names of the tensors' types.
    std::string types() const;

    // A token's coordinates do not follow from its place in a prefix, so they are part of a block's content. llama.cpp
    // forgets them when no sequence has the cell.
    bool has_coordinates() const { return !coordinates_.empty(); }
    Coordinates & coordinates(int32_t cell) const { return coordinates_[cell]; }

    void copy(const Copy & copy) const;

    // These copy KV between the pool and a buffer for `count` cells, which has each tensor's part in turn. A Copy's
    // `to` is an index in the buffer when reading, and its `from` is one when writing.
    size_t cell_bytes() const;
    void read_cells(const std::vector<Copy> & copies, size_t count, char * to) const;
    void write_cells(const std::vector<Copy> & copies, size_t count, const char * from) const;

    // A block takes at least one byte, even in a pool without layers.
    size_t block_bytes() const;
    void read(int32_t block, void * to) const;
    void write(int32_t block, const void * from) const;

    // Returns the default swap parameters, with callbacks that read and write these blocks.
    ggml_paged_swap_params swap_params() const;

    // Gives the host memory of free blocks back to the operating system.
    void release_free_pages(const Pool & pool) const;

private:
    template <typename Visit>
    void for_each_plane(const Visit & visit) const;

    std::vector<ggml_tensor *> tensors_;
    std::vector<ggml_tensor *> transposed_;
    size_t block_size_;
    mutable std::vector<Coordinates> coordinates_; // [cell]; like the tensors' data, it may change in a const call
};

} // namespace ggml_paged
