#include "cpp/cache/pool.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int32_t word_bits = 64;

uint64_t bit_of(int32_t block) {
    return uint64_t{1} << (block % word_bits);
}

} // namespace

Pool::Pool(int32_t blocks, int32_t block_size) : block_size_(block_size) {
    require_range(block_size, 1, max_slots, "block_size");
    require_range(blocks, 1, max_slots / block_size, "blocks");
    references_.resize(static_cast<size_t>(blocks) * block_size);
    fill_.resize(blocks);
    used_bitmap_.resize(ceil_div(blocks, word_bits));
}

void Pool::retain(int32_t slot) noexcept {
    if (references_[slot]++ > 0) {
        return;
    }
    ++used_slots_;
    const int32_t block = slot / block_size_;
    if (fill_[block]++ == 0) {
        ++used_blocks_;
        used_bitmap_[block / word_bits] |= bit_of(block);
    }
}

void Pool::release(int32_t slot) noexcept {
    if (--references_[slot] > 0) {
        return;
    }
    --used_slots_;
    first_open_slot_ = std::min(first_open_slot_, slot);
    const int32_t block = slot / block_size_;
    if (--fill_[block] == 0) {
        --used_blocks_;
        used_bitmap_[block / word_bits] &= ~bit_of(block);
        first_open_word_ = std::min(first_open_word_, block / word_bits);
    }
}

void Pool::clear() noexcept {
    std::fill(references_.begin(), references_.end(), 0);
    std::fill(fill_.begin(), fill_.end(), 0);
    std::fill(used_bitmap_.begin(), used_bitmap_.end(), 0);
    used_blocks_ = used_slots_ = first_open_word_ = first_open_slot_ = 0;
}

bool Pool::can_extend(Tail tail, int32_t owners) const {
    return tail && (*tail + 1) % block_size_ != 0 && references_[*tail] <= owners && references_[*tail + 1] == 0;
}

int64_t Pool::blocks_to_append(Tail tail, int64_t tokens) const {
    if (tokens == 0) {
        return 0;
    }
    const int64_t in_tail_block = tail ? (*tail + 1) % block_size_ : 0;
    return ceil_div<int64_t>(in_tail_block + tokens, block_size_) - (can_extend(tail) ? 1 : 0);
}

std::optional<int32_t> Pool::place(Tail tail, int32_t owners) {
    if (tail && can_extend(tail, owners)) {
        return *tail + 1;
    }
    if (free_blocks() > 0) {
        while (~used_bitmap_[first_open_word_] == 0) {
            ++first_open_word_;
        }
        return (first_open_word_ * word_bits + __builtin_ctzll(~used_bitmap_[first_open_word_])) * block_size_;
    }
    if (used_slots_ < slots()) {
        while (references_[first_open_slot_] > 0) {
            ++first_open_slot_;
        }
        return first_open_slot_;
    }
    return std::nullopt;
}

void Pool::check(const std::vector<int32_t> & expected) const {
    int32_t used_slots = 0;
    int32_t used_blocks = 0;
    for (int32_t block = 0; block < blocks(); ++block) {
        int32_t fill = 0;
        for (int32_t slot = block * block_size_; slot < (block + 1) * block_size_; ++slot) {
            if (references_[slot] != expected[slot]) {
                fail(GGML_PAGED_INTERNAL, "slot ", slot, " counts ", references_[slot], " references but ",
                     expected[slot], " sequences hold it");
            }
            if (expected[slot] == 0 && slot < first_open_slot_) {
                fail(GGML_PAGED_INTERNAL, "slot ", slot, " is free but lies below where searches start");
            }
            fill += expected[slot] > 0 ? 1 : 0;
        }
        const bool counted_as_used =
            (used_bitmap_[block / word_bits] & bit_of(block)) != 0 || block / word_bits < first_open_word_;
        if (fill != fill_[block] || counted_as_used != (fill > 0)) {
            fail(GGML_PAGED_INTERNAL, "block ", block, " holds ", fill, " tokens but is counted as ",
                 counted_as_used ? "used" : "free", " with ", fill_[block]);
        }
        used_slots += fill;
        used_blocks += fill > 0 ? 1 : 0;
    }
    if (used_slots != used_slots_ || used_blocks != used_blocks_) {
        fail(GGML_PAGED_INTERNAL, used_slots, " slots in ", used_blocks, " blocks are used, but the pool counts ",
             used_slots_, " in ", used_blocks_);
    }
}

} // namespace ggml_paged
