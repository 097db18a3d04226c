#pragma once

#include "cpp/cache/tables.h"
#include "cpp/llama/memory/caches.h"
#include "cpp/llama/memory/kv_blocks.h"

#include <ggml-paged-hooks.h>

#include <vector>

namespace ggml_paged {

// Tables over llama.cpp's cells, which stay the record of what each sequence holds. A cell's index is its slot.
//
// Every change to a cell's sequences passes through `gain`, `lose` or `clear`. So seq_cp, seq_rm, seq_keep and a
// restore all keep the pool right, with no hook of their own.
class CellTables : public Tables {
public:
    // `cells` belong to `context`, and own this object. `shares`: they are all that it keeps of a sequence.
    CellTables(llama_context & context, llama_kv_cells & cells, int32_t blocks, KvBlocks content, Window sight,
               bool shares);

    const llama_kv_cells & cells() const { return cells_; }
    const KvBlocks & content() const { return content_; }

    // Unlike Tables::window, it frees no block by itself: Placement takes passed tokens' cells as it needs them.
    const Window & sight() const { return sight_; }

    void gain(int32_t sequence, int32_t position, int32_t cell);
    void lose(int32_t sequence, int32_t cell);
    void clear();

    // Empties the cells that a Placement chose.
    void vacate(const hooks::Cells & chosen);

    // Of these cells, those that the sequence holds are copied to empty ones, or dropped. Other owners keep them.
    void rehouse(int32_t sequence, const hooks::Cells & sources, const hooks::Cells & targets);
    void drop(int32_t sequence, const hooks::Cells & dropped);

    // Copies a last, unfilled block that the sequence may not extend, if a block is available. Its later tokens then
    // fill whole blocks, which can be published.
    void own_tail(int32_t sequence);

    // A restored sequence then lies in whole blocks, which can be published. Saving it again gives other bytes.
    void restore_in_position_order() { restores_in_position_order_ = true; }
    bool restores_in_position_order() const { return restores_in_position_order_; }

    // seq_add and seq_div cannot report a failure, so the sequence takes no token until it is moved or removed.
    bool missed_a_move(int32_t sequence) const { return missed_a_move_[sequence]; }
    void set_missed_a_move(int32_t sequence, bool missed) { missed_a_move_[sequence] = missed && length(sequence) > 0; }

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
    friend class Placement;

    void take_cell(int32_t sequence, int32_t cell, int32_t token);
    void drop_passed(uint32_t cell);

    // A sequence's runs, kept up while it changes only at its ends, so that a decode step does not walk its cells.
    struct KnownRuns {
        std::vector<ggml_paged_run> runs;
        bool stale = false;
    };

    llama_context & context_;
    llama_kv_cells & cells_;
    KvBlocks content_;
    Window sight_;
    bool shares_;
    bool restores_in_position_order_ = false;
    mutable std::vector<KnownRuns> known_; // [sequence]
    std::vector<Tail> placed_tails_;       // [sequence], during a Placement
    std::vector<bool> missed_a_move_;      // [sequence]
};

} // namespace ggml_paged
