#pragma once

#include "cpp/cache/pool.h"
#include "cpp/cache/prefix/prefix_cache.h"

#include <vector>

namespace ggml_paged {

// Records which sequence holds which slots of a pool, and keeps the pool's references in step.
// The C API does so with block tables, llama.cpp with its cells.
class GGML_PAGED_API Tables {
public:
    Tables(int32_t blocks, int32_t block_size, int32_t window = 0, HashFunction hash = nullptr);
    Tables(const Tables &) = delete;
    Tables & operator=(const Tables &) = delete;
    virtual ~Tables() = default;

    const Pool & pool() const { return pool_; }
    PrefixCache & prefixes() { return prefixes_; }
    const PrefixCache & prefixes() const { return prefixes_; }

    // A token sees itself and the `window - 1` before it. 0: all.
    int32_t window() const { return window_; }
    int32_t first_block_needed(int32_t position) const;

    // By a sequence of `tokens` that grows by at most `chunk` at a time.
    int64_t most_blocks_held(int64_t tokens, int32_t chunk) const;

    // Those that hold a token.
    virtual std::vector<int32_t> sequences() const = 0;
    virtual int32_t length(int32_t sequence) const = 0;
    virtual Tail tail(int32_t sequence) const = 0;

    // Adds the sequence's runs to `out`, in position order.
    virtual void runs(int32_t sequence, std::vector<ggml_paged_run> & out) const = 0;

    // Drops all that the sequence holds, which may be nothing.
    void release(int32_t sequence) { truncate(sequence, 0); }

    // Gives back the blocks that the next token cannot see.
    virtual void slide(int32_t /*sequence*/) noexcept {}

    // Whether the blocks are all that the runtime keeps of a sequence. If not, it cannot take another's, or be cut
    // back.
    virtual bool can_share() const = 0;
    void truncate(int32_t sequence, int32_t length);

    // Gives an empty `child` the first tokens of `parent`. It may take one available block.
    virtual void fork(int32_t parent, int32_t child, int32_t length) = 0;

    // Spent on choosing slots and on planning attention, where the runtime counts it.
    mutable double planning_seconds = 0;

    ggml_paged_cache_stats stats() const;

    // For each block, a sequence that holds some of it, or -1.
    std::vector<int32_t> block_holders() const;

    // Throws if the pool's counts differ from what the tables hold.
    virtual void check() const;

protected:
    friend class PrefixCache;

    virtual void drop_after(int32_t sequence, int32_t length) = 0;

    // The block that holds exactly the sequence's tokens from `index * block_size`, or -1.
    virtual int32_t whole_block(int32_t sequence, int32_t index) const = 0;

    // Adds a block of those tokens to a sequence of whole blocks. -1: one that lies before the window.
    virtual void attach(int32_t sequence, int32_t block, const int32_t * tokens) = 0;

    Pool pool_;

private:
    int32_t window_;
    PrefixCache prefixes_;
};

} // namespace ggml_paged
