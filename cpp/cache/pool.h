#pragma once

#include "ggml_paged/common.h"

#include <optional>
#include <vector>

namespace ggml_paged {

constexpr int32_t default_block_size = 16;

// The slot of a sequence's last token, if it has one.
using Tail = std::optional<int32_t>;

// Counts the references to each slot, and chooses slots for new tokens. Who holds them is for Tables to know.
//
// A choice depends on the counts alone, and takes the lowest free block. So undoing the references undoes a dry run,
// and the used part of the KV tensors stays compact. It never evicts: PrefixCache::make_room comes first.
class GGML_PAGED_API Pool {
public:
    static constexpr int32_t max_slots = 1 << 28;

    Pool(int32_t blocks, int32_t block_size);

    int32_t block_size() const { return block_size_; }
    int32_t blocks() const { return static_cast<int32_t>(fill_.size()); }
    int32_t cells() const { return static_cast<int32_t>(references_.size()); }
    int32_t used_blocks() const { return used_blocks_; }
    int32_t cached_blocks() const { return cached_blocks_; }
    int32_t available_blocks() const { return blocks() - used_blocks_; }
    int32_t free_blocks() const { return available_blocks() - cached_blocks_; }
    int32_t used_cells() const { return used_cells_; }
    int32_t references(int32_t slot) const { return references_[slot]; }

    // How many of the block's slots hold a token.
    int32_t fill(int32_t block) const { return fill_[block]; }

    void retain(int32_t slot) noexcept;
    void release(int32_t slot) noexcept;
    void clear() noexcept; // of references

    // A pinned block holds a prefix, and takes no new token. With no reference it is cached, not free.
    bool is_pinned(int32_t block) const { return pinned_[block]; }
    void pin(int32_t block) noexcept;
    void unpin(int32_t block) noexcept;

    // Cached blocks queue in the order in which they were let go, or touched.
    int32_t oldest_cached() const { return queue_[blocks()].next; }
    void touch(int32_t block) noexcept;

    // The lowest.
    std::optional<int32_t> free_block();

    // Whether the next token of `owners` sequences may follow `tail` in its block: only if no other shares the tail.
    bool can_extend(Tail tail, int32_t owners = 1) const;

    // The free blocks that `tokens` more need. A tail block that cannot be extended counts as copied.
    int64_t blocks_to_append(Tail tail, int64_t tokens) const;

    // A slot for the token after `tail`: the next in its block, else the first of a free block, else, with no pin, any
    // free one. The slot stays free until it is retained.
    std::optional<int32_t> place(Tail tail, int32_t owners = 1);

    // Throws unless each slot has `expected[slot]` references and all that is derived from them agrees.
    void check(const std::vector<int32_t> & expected) const;

private:
    struct Link {
        int32_t previous;
        int32_t next;
    };

    void enqueue(int32_t block) noexcept;
    void dequeue(int32_t block) noexcept;
    void mark_taken(int32_t block, bool taken) noexcept;

    int32_t block_size_;
    std::vector<int32_t> references_;    // [slots]
    std::vector<int32_t> fill_;          // [blocks]
    std::vector<uint64_t> taken_bitmap_; // a bit a block: it is used or cached
    std::vector<bool> pinned_;           // [blocks]
    std::vector<Link> queue_;            // [blocks + 1]: a ring, whose last link is its start
    int32_t pinned_blocks_ = 0;
    int32_t cached_blocks_ = 0;
    int32_t used_blocks_ = 0;
    int32_t used_cells_ = 0;

    // Where searches start: nothing below is free.
    int32_t first_open_word_ = 0;
    int32_t first_open_slot_ = 0;
};

} // namespace ggml_paged
