#include "cpp/cache/pool.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"
#include "cpp/common/pages.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int32_t word_bits = 64;

uint64_t bit_of(int32_t block) {
    return uint64_t{1} << (block % word_bits);
}

} // namespace

Pool::Pool(int32_t blocks, int32_t block_size) : block_size_(block_size), usable_blocks_(blocks) {
    require_range(block_size, 1, max_cells, "block_size");
    require_range(blocks, 1, max_cells / block_size, "blocks");
    references_.resize(static_cast<size_t>(blocks) * block_size);
    drop_pages(references_.data(), references_.size() * sizeof(int32_t)); // Most of a large pool is never used.
    fill_.resize(blocks);
    taken_bitmap_.resize(ceil_div(blocks, word_bits));
    pinned_.resize(blocks);
    queue_.resize(blocks + 1, {blocks, blocks});
}

void Pool::retain(int32_t cell) noexcept {
    if (references_[cell]++ > 0) {
        return;
    }
    ++used_cells_;
    const int32_t block = cell / block_size_;
    if (fill_[block]++ == 0) {
        ++used_blocks_;
        if (pinned_[block]) {
            dequeue(block);
        } else {
            mark_taken(block, true);
        }
    }
}

void Pool::release(int32_t cell) noexcept {
    if (--references_[cell] > 0) {
        return;
    }
    --used_cells_;
    first_open_cell_ = std::min(first_open_cell_, cell);
    const int32_t block = cell / block_size_;
    if (--fill_[block] == 0) {
        --used_blocks_;
        if (pinned_[block]) {
            enqueue(block, blocks());
        } else {
            mark_taken(block, false);
        }
    }
}

void Pool::clear() noexcept {
    for (int32_t cell = 0; used_cells_ > 0; ++cell) {
        if (references_[cell] > 0) {
            references_[cell] = 1;
            release(cell);
        }
    }
}

void Pool::pin(int32_t block) noexcept {
    pinned_[block] = true;
    ++pinned_blocks_;
    if (fill_[block] == 0) {
        mark_taken(block, true);
        enqueue(block, blocks());
    }
}

void Pool::unpin(int32_t block) noexcept {
    pinned_[block] = false;
    --pinned_blocks_;
    if (fill_[block] == 0) {
        dequeue(block);
        mark_taken(block, false);
    }
}

void Pool::move_pin(int32_t from, int32_t to) noexcept {
    pin(to);
    if (fill_[to] == 0) {
        dequeue(to);
        enqueue(to, from);
    }
    unpin(from);
}

void Pool::touch(int32_t block) noexcept {
    if (fill_[block] == 0) {
        dequeue(block);
        enqueue(block, blocks());
    }
}

void Pool::enqueue(int32_t block, int32_t before) noexcept {
    queue_[block] = {queue_[before].previous, before};
    queue_[queue_[block].previous].next = queue_[before].previous = block;
    ++cached_blocks_;
}

void Pool::dequeue(int32_t block) noexcept {
    queue_[queue_[block].previous].next = queue_[block].next;
    queue_[queue_[block].next].previous = queue_[block].previous;
    --cached_blocks_;
}

void Pool::mark_taken(int32_t block, bool taken) noexcept {
    uint64_t & word = taken_bitmap_[block / word_bits];
    if (taken) {
        word |= bit_of(block);
    } else {
        word &= ~bit_of(block);
        first_open_word_ = std::min(first_open_word_, block / word_bits);
    }
}

bool Pool::try_commit(int32_t blocks) noexcept {
    if (backing_ == nullptr || backing_->try_commit(blocks * block_size_)) {
        usable_blocks_ = std::max(usable_blocks_, blocks);
        return true;
    }
    usable_blocks_ = std::min(blocks - 1, backing_->committed_cells() / block_size_);
    return false;
}

void Pool::commit_free_blocks(int64_t blocks) noexcept {
    if (blocks > 0) {
        try_commit(static_cast<int32_t>(std::min<int64_t>(used_blocks_ + cached_blocks_ + blocks, usable_blocks_)));
    }
}

void Pool::undo_shrink() noexcept {
    if (usable_blocks_ < blocks()) {
        usable_blocks_ =
            backing_->is_short() ? std::min(blocks(), backing_->committed_cells() / block_size_) : blocks();
    }
}

int32_t Pool::extent() const {
    int32_t extent = blocks();
    while (extent > 0 && fill_[extent - 1] == 0 && !pinned_[extent - 1]) {
        --extent;
    }
    return extent;
}

std::optional<int32_t> Pool::free_block() {
    if (free_blocks() <= 0) {
        return std::nullopt;
    }
    while (~taken_bitmap_[first_open_word_] == 0) {
        ++first_open_word_;
    }
    const int32_t block = first_open_word_ * word_bits + trailing_zeros(~taken_bitmap_[first_open_word_]);
    return try_commit(block + 1) ? std::optional(block) : std::nullopt;
}

bool Pool::can_extend(Tail tail, int32_t owners) const {
    return tail && (*tail + 1) % block_size_ != 0 && references_[*tail] <= owners && references_[*tail + 1] == 0 &&
           !pinned_[*tail / block_size_];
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
    if (const std::optional<int32_t> block = free_block()) {
        return *block * block_size_;
    }
    if (used_cells_ < usable_blocks_ * block_size_ && pinned_blocks_ == 0) {
        while (references_[first_open_cell_] > 0) {
            ++first_open_cell_;
        }
        return first_open_cell_;
    }
    return std::nullopt;
}

void Pool::check(const std::vector<int32_t> & expected) const {
    int32_t used_cells = 0;
    int32_t used_blocks = 0;
    int32_t unqueued = 0;
    for (int32_t block = 0; block < blocks(); ++block) {
        int32_t fill = 0;
        for (int32_t cell = block * block_size_; cell < (block + 1) * block_size_; ++cell) {
            if (references_[cell] != expected[cell]) {
                fail(GGML_PAGED_INTERNAL, "cell ", cell, " counts ", references_[cell], " references but ",
                     expected[cell], " sequences hold it");
            }
            if (expected[cell] == 0 && cell < first_open_cell_) {
                fail(GGML_PAGED_INTERNAL, "cell ", cell, " is free but lies below where searches start");
            }
            fill += expected[cell] > 0 ? 1 : 0;
        }
        const bool counted_as_used =
            (taken_bitmap_[block / word_bits] & bit_of(block)) != 0 || block / word_bits < first_open_word_;
        if (fill != fill_[block] || counted_as_used != (fill > 0 || pinned_[block])) {
            fail(GGML_PAGED_INTERNAL, "block ", block, " holds ", fill, " tokens but is counted as ",
                 counted_as_used ? "used" : "free", " with ", fill_[block]);
        }
        unqueued += fill == 0 && pinned_[block] ? 1 : 0;
        used_cells += fill;
        used_blocks += fill > 0 ? 1 : 0;
    }
    const int32_t cached_blocks = unqueued;
    for (int32_t block = oldest_cached(); block != blocks() && fill_[block] == 0 && unqueued >= 0;
         block = queue_[block].next) {
        --unqueued;
    }
    if (unqueued != 0 || cached_blocks != cached_blocks_) {
        fail(GGML_PAGED_INTERNAL, cached_blocks, " blocks are cached, but the pool counts ", cached_blocks_,
             " and queues ", cached_blocks - unqueued);
    }
    if (used_cells != used_cells_ || used_blocks != used_blocks_) {
        fail(GGML_PAGED_INTERNAL, used_cells, " cells in ", used_blocks, " blocks are used, but the pool counts ",
             used_cells_, " in ", used_blocks_);
    }
}

} // namespace ggml_paged
