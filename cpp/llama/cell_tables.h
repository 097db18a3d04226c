#pragma once

#include "cpp/cache/tables.h"
#include "cpp/llama/kv_blocks.h"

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
    // `cells` belong to `memory`, and own this object. `shares`: they are all that it keeps of a sequence.
    CellTables(llama_memory_i & memory, llama_kv_cells & cells, int32_t blocks, int32_t block_size,
               std::shared_ptr<const KvBlocks> content, bool shares);

    void gain(int32_t sequence, int32_t position, int32_t cell);
    void lose(int32_t sequence, int32_t cell);
    void clear();

    // A free cell for each token, or none at all. The pool is as it was afterwards.
    std::vector<uint32_t> place(const llama_ubatch & ubatch);

    std::vector<int32_t> sequences() const override;
    int32_t length(int32_t sequence) const override;
    Tail tail(int32_t sequence) const override;
    void runs(int32_t sequence, std::vector<ggml_paged_run> & out) const override;
    bool can_share() const override { return shares_; }
    void fork(int32_t parent, int32_t child, int32_t length) override;
    void check() const override;

protected:
    void drop_after(int32_t sequence, int32_t length) override;
    int32_t whole_block(int32_t sequence, int32_t index) const override;
    void attach(int32_t sequence, int32_t block, const int32_t * tokens) override;

private:
    void take_cell(int32_t sequence, int32_t cell, int32_t token);

    // A sequence's runs, kept up while it changes only at its end, so that a decode step does not walk its cells.
    struct KnownRuns {
        std::vector<ggml_paged_run> runs;
        bool stale = false;
    };

    llama_memory_i & memory_;
    llama_kv_cells & cells_;
    std::shared_ptr<const KvBlocks> content_;
    bool shares_;
    mutable std::vector<KnownRuns> known_; // [sequence]
    std::vector<Tail> placed_tails_;       // [sequence], during `place`
};

} // namespace ggml_paged
