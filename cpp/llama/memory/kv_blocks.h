// Reads, writes and copies the K and V data of a pool's blocks.
#pragma once

#include "cpp/cache/pool.h"
#include "cpp/common/export.h"
#include "ggml_paged/prefix.h"

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

struct ggml_tensor;

namespace ggml_paged {

class GpuTransfers;

// Covers the tensors of all the layers of one KV cache, on whichever devices they are. On a CUDA GPU, copies and writes
// are queued, so `flush` must precede any use of the tensors by llama.cpp.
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

    // Under M-RoPE, a token's coordinates are its position, row and column.
    using Coordinates = std::array<int32_t, 3>;

    // Each of `tensors` has a row for each cell. Each of `transposed` has a column for each cell, as V does without
    // flash attention. Under M-RoPE, `coordinate_cells` is the number of cells, and otherwise it is 0. Each copy, read
    // and write first calls `wait_for_graphs`, since a GPU may still be computing a batch whose logits nobody has read.
    KvBlocks(
        std::vector<ggml_tensor *> tensors, const std::vector<ggml_tensor *> & transposed, int32_t block_size,
        size_t coordinate_cells = 0, std::function<void()> wait_for_graphs = [] {});

    // Returns an instance with no layers, which lets a model that has only recurrent state use the store.
    static const KvBlocks & none();

    int32_t block_size() const { return static_cast<int32_t>(block_size_); }
    const std::vector<ggml_tensor *> & tensors() const { return tensors_; }
    bool contains(const ggml_tensor * tensor) const;

    // Returns the names of the tensors' types.
    std::string types() const;

    // Under M-RoPE a token's coordinates do not follow from its index, and llama.cpp forgets them when no sequence has
    // the cell. So they are kept here, as part of a block's content.
    bool has_coordinates() const { return !coordinates_.empty(); }
    Coordinates & coordinates(int32_t cell) const { return coordinates_[cell]; }

    // Copies KV within the pool. No cell may be both a source and a target.
    void copy(const std::vector<Copy> & copies) const;

    // read_cells and write_cells copy KV between the pool and a buffer for `count` cells, which has each tensor's part
    // in turn. A Copy's `to` is an index in the buffer when reading, and its `from` is such an index when writing.
    size_t cell_bytes() const { return cell_bytes_; }
    void read_cells(const std::vector<Copy> & copies, size_t count, char * to) const;
    void write_cells(const std::vector<Copy> & copies, size_t count, const char * from) const;

    // A block takes at least one byte, even in a pool without layers.
    size_t block_bytes() const;
    void read(int32_t block, void * to) const;
    void write(int32_t block, const void * from) const;

    // Lets a GPU prefetch these blocks, which will be read next and must not change before the next `flush`.
    void will_read(const std::vector<int32_t> & blocks) const;

    // `flush` runs the queued copies and writes, which stay queued if it throws. `discard_queued` drops them.
    void flush() const;
    void discard_queued() const noexcept;

    // Returns the default swap parameters, with callbacks that read and write these blocks.
    ggml_paged_swap_params swap_params() const;

    // Gives the host memory of free blocks back to the operating system.
    void release_free_pages(const Pool & pool) const;

private:
    // A plane is a part of a tensor that has `stride` bytes for each cell, from the offset `start` on. In a buffer for
    // `count` cells, its part starts after `count * offset` bytes.
    struct Plane {
        ggml_tensor * tensor;
        size_t start;
        size_t stride;
        size_t offset;
    };

    std::vector<ggml_tensor *> tensors_;
    std::vector<std::shared_ptr<GpuTransfers>> gpus_;
    std::vector<Plane> planes_; // The tensors that are not on a CUDA GPU are copied through ggml, by planes.
    std::function<void()> wait_for_graphs_;
    size_t cell_bytes_ = 0;
    size_t block_size_;
    mutable std::vector<Coordinates> coordinates_; // [cell]; mutable, since a const method also writes the tensors
};

} // namespace ggml_paged
