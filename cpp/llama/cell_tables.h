#pragma once

#include "cpp/cache/tables.h"

#include <vector>

class llama_kv_cells;
struct llama_memory_i;
struct llama_ubatch;

namespace ggml_paged {

// Tables over llama.cpp's cells, which stay the record of what each sequence holds. A cell's index is its slot.
//
// Every change to a cell's sequences passes through `gain`, `lose` or `clear`. So seq_cp, seq_rm, a restore and the dry
// run of llama_kv_cache::prepare all keep the pool right, with no hook of their own.
class CellTables : public Tables {
public:
    // `cells` belong to `memory`, and own this object.
    CellTables(llama_memory_i & memory, const llama_kv_cells & cells, int32_t blocks, int32_t block_size);

    void gain(int32_t sequence, int32_t position, int32_t cell);
    void lose(int32_t sequence, int32_t cell);
    void clear();

    // A free cell for each token, or none at all. The pool is as it was afterwards.
    std::vector<uint32_t> place(const llama_ubatch & ubatch);

    std::vector<int32_t> sequences() const override;
    int32_t length(int32_t sequence) const override;
    Tail tail(int32_t sequence) const override;
    void runs(int32_t sequence, std::vector<ggml_paged_run> & out) const override;
    void release(int32_t sequence) override;
    void check() const override;

private:
    // A sequence's runs, kept up while it changes only at its end, so that a decode step does not walk its cells.
    struct KnownRuns {
        std::vector<ggml_paged_run> runs;
        bool stale = false;
    };

    llama_memory_i & memory_;
    const llama_kv_cells & cells_;
    mutable std::vector<KnownRuns> known_; // [sequence]
    std::vector<Tail> placed_tails_;       // [sequence], during `place`
};

} // namespace ggml_paged
