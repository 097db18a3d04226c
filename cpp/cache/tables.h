#pragma once

#include "cpp/cache/pool.h"
#include "ggml_paged/cache.h"

#include <vector>

namespace ggml_paged {

// Records which sequence holds which slots of a pool, and keeps the pool's references in step.
// The C API does so with block tables, llama.cpp with its cells.
class GGML_PAGED_API Tables {
public:
    Tables(int32_t blocks, int32_t block_size) : pool_(blocks, block_size) {}
    Tables(const Tables &) = delete;
    Tables & operator=(const Tables &) = delete;
    virtual ~Tables() = default;

    const Pool & pool() const { return pool_; }

    // Those that hold a token.
    virtual std::vector<int32_t> sequences() const = 0;
    virtual int32_t length(int32_t sequence) const = 0;
    virtual Tail tail(int32_t sequence) const = 0;

    // Adds the sequence's runs to `out`, in position order.
    virtual void runs(int32_t sequence, std::vector<ggml_paged_run> & out) const = 0;

    // Drops all that the sequence holds, which may be nothing.
    virtual void release(int32_t sequence) = 0;

    ggml_paged_cache_stats stats() const;

    // For each block, a sequence that holds some of it, or -1.
    std::vector<int32_t> block_holders() const;

    // Throws if the pool's counts differ from what the tables hold.
    virtual void check() const;

protected:
    Pool pool_;
};

} // namespace ggml_paged
