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
// and the used part of the KV tensors stays compact.
class GGML_PAGED_API Pool {
public:
    static constexpr int32_t max_slots = 1 << 28;

    Pool(int32_t blocks, int32_t block_size);

    int32_t block_size() const { return block_size_; }
    int32_t blocks() const { return static_cast<int32_t>(fill_.size()); }
    int32_t slots() const { return static_cast<int32_t>(references_.size()); }
    int32_t used_blocks() const { return used_blocks_; }
    int32_t free_blocks() const { return blocks() - used_blocks_; }
    int32_t used_slots() const { return used_slots_; }
    int32_t references(int32_t slot) const { return references_[slot]; }

    // How many of the block's slots hold a token.
    int32_t fill(int32_t block) const { return fill_[block]; }

    void retain(int32_t slot) noexcept;
    void release(int32_t slot) noexcept;
    void clear() noexcept;

    // Whether the next token of `owners` sequences may follow `tail` in its block: only if no other shares the tail.
    bool can_extend(Tail tail, int32_t owners = 1) const;

    // The free blocks that `tokens` more need. A tail block that cannot be extended counts as copied.
    int64_t blocks_to_append(Tail tail, int64_t tokens) const;

    // A slot for the token after `tail`: the next in its block, else the first of a free block, else any free one.
    // The slot stays free until it is retained.
    std::optional<int32_t> place(Tail tail, int32_t owners = 1);

    // Throws unless each slot has `expected[slot]` references and all that is derived from them agrees.
    void check(const std::vector<int32_t> & expected) const;

private:
    int32_t block_size_;
    std::vector<int32_t> references_;   // [slots]
    std::vector<int32_t> fill_;         // [blocks]
    std::vector<uint64_t> used_bitmap_; // a bit a block
    int32_t used_blocks_ = 0;
    int32_t used_slots_ = 0;

    // Where searches start: nothing below is free.
    int32_t first_open_word_ = 0;
    int32_t first_open_slot_ = 0;
};

} // namespace ggml_paged
