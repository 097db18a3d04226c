// The block pool: reference counts and allocation for the KV cache's cells. A cell is one token's row of K and V, and a
// block is `block_size` consecutive cells.
#pragma once

#include "cpp/cache/backing.h"
#include "cpp/common/export.h"
#include "ggml_paged/common.h"

#include <optional>
#include <vector>

namespace ggml_paged {

constexpr int32_t default_block_size = 16;

// A tail is the cell of a sequence's last token. An empty sequence has none.
using Tail = std::optional<int32_t>;

// The pool counts the references to each cell, and chooses cells for new tokens. Tables records which sequences hold
// them. A block is used if any of its cells has a reference, else cached if it is pinned, else free.
//
// A choice depends on the counts alone, and takes the lowest free block. So releasing the cells of a dry run undoes it,
// and the used part of the KV tensors stays compact. The pool never evicts: call PrefixCache::evict_until_free first.
class GGML_PAGED_CLASS_API Pool {
public:
    static constexpr int32_t max_cells = 1 << 28;

    Pool(int32_t blocks, int32_t block_size);

    int32_t block_size() const { return block_size_; }
    int32_t blocks() const { return static_cast<int32_t>(fill_.size()); }
    int32_t cells() const { return static_cast<int32_t>(references_.size()); }
    int32_t used_blocks() const { return used_blocks_; }
    int32_t cached_blocks() const { return cached_blocks_; }
    int32_t pinned_blocks() const { return pinned_blocks_; }
    int32_t available_blocks() const { return usable_blocks_ - used_blocks_; }
    int32_t free_blocks() const { return available_blocks() - cached_blocks_; }
    int32_t used_cells() const { return used_cells_; }
    int32_t references(int32_t cell) const { return references_[cell]; }

    // Returns how many of the block's cells hold a token.
    int32_t fill(int32_t block) const { return fill_[block]; }

    void retain(int32_t cell) noexcept;
    void release(int32_t cell) noexcept;

    // Releases every reference. Pinned blocks stay cached.
    void clear() noexcept;

    // The prefix cache pins the blocks that it publishes. A pinned block takes no new token.
    bool is_pinned(int32_t block) const { return pinned_[block]; }
    void pin(int32_t block) noexcept;
    void unpin(int32_t block) noexcept;

    // Pins `to` and unpins `from`, which no sequence may hold. If `to` is then cached, it takes `from`'s turn for
    // eviction.
    void move_pin(int32_t from, int32_t to) noexcept;

    // Cached blocks wait for eviction in an LRU queue. A block moves to the back when it is released or touched.
    int32_t oldest_cached() const { return queue_[blocks()].next; }
    int32_t next_cached(int32_t block) const { return queue_[block].next; }
    void touch(int32_t block) noexcept;

    // With a backing, a block gets its memory when it is first chosen. If memory runs out, the pool shrinks to the
    // blocks that have some, which include every used and cached block. `backing` must outlive the pool's use.
    void set_backing(Backing * backing) { backing_ = backing; }
    int32_t usable_blocks() const { return usable_blocks_; }

    // These give memory to the first `blocks` blocks, or to the next `blocks` free blocks, or else shrink the pool.
    bool try_commit(int32_t blocks) noexcept;
    void commit_free_blocks(int64_t blocks) noexcept;

    // Undoes a shrink, as far as memory has come back.
    void undo_shrink() noexcept;

    // Returns how many blocks there are up to the last used or cached block.
    int32_t extent() const;

    // Returns the lowest free block, if there is one.
    std::optional<int32_t> free_block();

    // True if a new token may take the cell after `tail` in the same block. That cell must be free, the block must not
    // be pinned, and only the `owners` sequences that get the token may hold the tail.
    bool can_extend(Tail tail, int32_t owners = 1) const;

    // Returns how many free blocks it takes to append `tokens` tokens. A partly filled tail block that cannot be
    // extended costs one block, for copy-on-write.
    int64_t blocks_to_append(Tail tail, int64_t tokens) const;

    // Chooses a cell for the token after `tail`: the next cell in the same block, else the first cell of a free block,
    // else any free cell, provided that no block is pinned. The cell stays free until it is retained.
    std::optional<int32_t> place(Tail tail, int32_t owners = 1);

    // Throws unless each cell has `expected[cell]` references and every count that derives from them agrees.
    void check(const std::vector<int32_t> & expected) const;

private:
    struct Link {
        int32_t previous;
        int32_t next;
    };

    void enqueue(int32_t block, int32_t before) noexcept;
    void dequeue(int32_t block) noexcept;
    void mark_taken(int32_t block, bool taken) noexcept;

    int32_t block_size_;
    int32_t usable_blocks_;
    Backing * backing_ = nullptr;
    std::vector<int32_t> references_;    // [cells]
    std::vector<int32_t> fill_;          // [blocks]
    std::vector<uint64_t> taken_bitmap_; // one bit for each block, set if it is used or cached
    std::vector<bool> pinned_;           // [blocks]
    std::vector<Link> queue_;            // [blocks + 1]: the LRU ring; the last link is its head
    int32_t pinned_blocks_ = 0;
    int32_t cached_blocks_ = 0;
    int32_t used_blocks_ = 0;
    int32_t used_cells_ = 0;

    // Searches for a free block or cell start here, because nothing lower is free.
    int32_t first_open_word_ = 0;
    int32_t first_open_cell_ = 0;
};

} // namespace ggml_paged
