// One group of blocks: a pool, its prefix cache, and the interface that maps sequences to cells.
#pragma once

#include "cpp/cache/pool.h"
#include "cpp/cache/prefix/prefix_cache.h"
#include "cpp/common/export.h"

#include <vector>

namespace ggml_paged {

// Tables record which sequence holds which cells of a pool, and keep the pool's reference counts in step.
// BlockTables implements them for the C API, and CellTables over llama.cpp's own cells.
class GGML_PAGED_CLASS_API Tables {
public:
    Tables(int32_t blocks, int32_t block_size, int32_t window = 0, HashFunction hash = nullptr);
    Tables(const Tables &) = delete;
    Tables & operator=(const Tables &) = delete;
    virtual ~Tables() = default;

    const Pool & pool() const { return pool_; }
    PrefixCache & prefixes() { return prefixes_; }
    const PrefixCache & prefixes() const { return prefixes_; }

    // Under a sliding window, a token attends to itself and the `window - 1` tokens before it. 0 means no window.
    int32_t window() const { return window_; }

    // Returns the number of the first block that a sequence must still hold to compute the token at `position`.
    int32_t first_block_needed(int32_t position) const;

    // Returns the most blocks that a sequence holds at once while it grows to `tokens`, by at most `chunk` at a time.
    int64_t most_blocks_held(int64_t tokens, int32_t chunk) const;

    // Returns the ids of the sequences that hold a token.
    virtual std::vector<int32_t> sequences() const = 0;
    virtual int32_t length(int32_t sequence) const = 0;
    virtual Tail tail(int32_t sequence) const = 0;

    // Adds the sequence's runs to `out`, in position order.
    virtual void runs(int32_t sequence, std::vector<ggml_paged_run> & out) const = 0;

    // Releases all of the sequence's cells. The sequence may be empty.
    void release(int32_t sequence) { truncate(sequence, 0); }

    // Releases the blocks that lie before the sliding window of the sequence's next token.
    virtual void slide(int32_t /*sequence*/) noexcept {}

    // False if the tables only count tokens, or if a token's KV depends on more than the tokens before it.
    virtual bool can_share() const = 0;

    // Returns sequences that hold the whole of a block. Tables that would have to search for them return none.
    virtual std::vector<int32_t> holders(int32_t /*block*/) const { return {}; }

    // These are the Pool's functions of the same names.
    void commit_free_blocks(int64_t blocks) noexcept { pool_.commit_free_blocks(blocks); }
    void undo_shrink() noexcept { pool_.undo_shrink(); }

    // Keeps the sequence's first `length` tokens, and releases the rest.
    void truncate(int32_t sequence, int32_t length);

    // Gives an empty `child` the first `length` tokens of `parent`. The fork may take one free or cached block.
    virtual void fork(int32_t parent, int32_t child, int32_t length) = 0;

    // Call this between steps, once `new_blocks` blocks are free for the next. Tables whose attention gains by it then
    // move the blocks of the `running` sequences, and that many free ones, to the start of the pool.
    virtual void compact(const std::vector<int32_t> & /*running*/, int64_t /*new_blocks*/) noexcept {}

    // The user of the tables may add to this total the time that it spends choosing cells and planning attention.
    mutable double planning_seconds = 0;

    ggml_paged_cache_stats stats() const;

    // Returns, for each block, a sequence that holds some of its cells, or -1 if no sequence does.
    std::vector<int32_t> block_holders() const;

    // Throws if the pool's counts differ from what the tables hold.
    virtual void check() const;

protected:
    friend class PrefixCache;

    // Releases the cells after the sequence's first `length` tokens. `truncate` then updates the prefix cache.
    virtual void drop_after(int32_t sequence, int32_t length) = 0;

    // Returns the block that holds exactly the `block_size` tokens from `index * block_size` on, or -1 if no block
    // does.
    virtual int32_t whole_block(int32_t sequence, int32_t index) const = 0;

    // Appends a shared block, which holds `tokens`, to a sequence of whole blocks. A `block` of -1 stands for a block
    // that lies before the sliding window.
    virtual void attach(int32_t sequence, int32_t block, const int32_t * tokens) = 0;

    // Says that these blocks are about to be swapped out in this order, so that one transfer can fetch many.
    virtual void will_read(const std::vector<int32_t> & /*blocks*/) {}

    Pool pool_;

private:
    int32_t window_;
    PrefixCache prefixes_;
};

} // namespace ggml_paged
