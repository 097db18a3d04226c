// Connects a block pool to the cells of one llama_kv_cache.
#pragma once

#include "cpp/cache/tables.h"
#include "cpp/llama/memory/caches.h"
#include "cpp/llama/memory/kv_blocks.h"

#include <ggml-paged-hooks.h>

#include <map>
#include <set>
#include <vector>

namespace ggml_paged {

class OnDemandMemory;

// Holds what llama.cpp records about the token in a cell. The row and the column are used only under M-RoPE.
struct CellToken {
    int32_t position;
    int32_t row;
    int32_t column;
    int32_t id;

    KvBlocks::Coordinates coordinates() const { return {position, row, column}; }
};

// Implements Tables over llama.cpp's cells, which remain the record of which tokens each sequence has. Cell i of the KV
// cache is cell i of the pool.
//
// Every change to a cell's sequences passes through on_cell_added, on_cell_removed or on_cleared. So seq_cp, seq_rm,
// seq_keep and a restore all keep the pool's reference counts right, with no hook of their own.
class CellTables : public Tables {
public:
    // `cells` belongs to `context`, and owns this object. `can_share` lets the prefix cache share this pool's blocks.
    CellTables(llama_context & context, llama_kv_cells & cells, int32_t blocks, KvBlocks content,
               Window attention_window, bool can_share);

    const llama_context & context() const { return context_; }
    const llama_kv_cells & cells() const { return cells_; }
    const KvBlocks & content() const { return content_; }

    // Unlike Tables::window, this window frees no block by itself. Placement takes back the cells of expired tokens
    // when it needs them.
    const Window & attention_window() const { return attention_window_; }

    // A sparse-attention model's indexer has a KV cache of its own, which must have each token in the same cell as this
    // one. llama.cpp's calls change both caches. After this call, so do the methods of this class, and the indexer's
    // cache takes the cells that this pool chooses. This pool's content must include the indexer's keys.
    // `stale_from` is that of by_version::SparseMemory.
    void pair_with_indexer(llama_kv_cells & cells, int32_t * stale_from);
    bool has_indexer() const { return indexer_ != nullptr; }

    // For an indexer's tables, returns those that they are paired with. Otherwise returns null.
    CellTables * attention_tables() const { return attention_tables_; }

    // For each sequence, these are the cells that its restore chose, until the indexer's restore has taken them too.
    std::map<int32_t, hooks::Cells> restored_cells;

    // True if attention reads every cell up to the last in use. `compact` does nothing otherwise.
    bool stays_compact = false;

    // Returns how many cells, padded as llama.cpp pads them, hold every key of the sequences that have these cells.
    uint32_t cells_to_attend(const hooks::Cells & placed) const;

    // Makes the pool map its GPU memory on demand through `memory`, unless that is null.
    void set_on_demand(std::shared_ptr<OnDemandMemory> memory);
    OnDemandMemory * on_demand() const { return on_demand_.get(); }

    // Waits until the context has finished computing its graphs.
    void synchronize() const;

    // Commits memory for every block, and never gives it back. Throws if the GPU has too little.
    void commit_whole_pool();

    // Gives the memory of free blocks back to the operating system, or to the GPU.
    void release_free_memory();

    // Call this before choosing cells for a batch or a restore. Logs why and returns false if the KV is unusable.
    bool prepare_for_tokens();

    // True if llama.cpp need not fill the attention mask: the latest graph reads none, and the next is not expected to.
    bool needs_no_mask() const { return needs_no_mask_; }
    void set_needs_no_mask(bool value) { needs_no_mask_ = value; }

    // True if llama.cpp's attention mask is compared with the op's plan, as it is for an unknown architecture.
    bool mask_is_checked() const { return mask_is_checked_; }
    void set_mask_is_checked(bool value) { mask_is_checked_ = value; }

    // llama.cpp's hooks call these just before the cells change.
    void on_cell_added(int32_t sequence, int32_t position, int32_t cell);
    void on_cell_removed(int32_t sequence, int32_t cell);
    void on_cleared();

    CellToken token_in(uint32_t cell) const;
    std::vector<int32_t> owners_of(int32_t cell) const;

    // Returns how many of the sequence's tokens have this position. Only an image under M-RoPE has more than one.
    int32_t tokens_at(int32_t sequence, int32_t position) const;

    // Returns the cells of `count` of the sequence's tokens, in order, from its token number `first` on.
    hooks::Cells cells_of(int32_t sequence, int32_t first, int32_t count) const;

    // Returns the position of the token that follows the sequence's first `length` tokens.
    int32_t position_after(int32_t sequence, int32_t length) const;

    // Adds the sequence to a cell that already holds the token's KV. An empty cell also gets its position and id.
    void add_cell(int32_t sequence, uint32_t cell, const CellToken & token);

    // Adds `delta` to the position of a cell that only one sequence has. Its keys are rotated before the next batch.
    void shift_cell(uint32_t cell, int32_t delta) { cells_.pos_add(cell, delta); }

    // Returns the sequence's cells whose positions are from `begin` to before `end`, in order.
    hooks::Cells cells_between(int32_t sequence, int32_t begin, int32_t end) const;

    // True if the sliding window has every key that the sequence's next token attends to.
    bool has_whole_window(int32_t sequence) const;

    // Empties the cells that a Placement chose, which may still contain expired tokens.
    void purge_cells(const hooks::Cells & chosen);

    // Moves the sequence's tokens from `sources` to the empty cells `targets`, and copies their KV. Other sequences
    // that share a source keep it. A source that the sequence does not have is skipped.
    void move_cells(int32_t sequence, const hooks::Cells & sources, const hooks::Cells & targets);

    // Removes the sequence from these cells. Other sequences that share a cell keep it.
    void remove_cells(int32_t sequence, const hooks::Cells & removed);

    // Copy-on-write for the last block: if that block is partial and the sequence may not extend it, copies it to a new
    // block, provided one is available. The sequence's later tokens then fill whole blocks, which the prefix cache can
    // publish.
    void unshare_tail(int32_t sequence);

    // Makes later restores place a sequence's tokens in position order, so that they fill whole blocks that the prefix
    // cache can publish. The cost is that saving a restored sequence again gives different bytes.
    void restore_in_position_order() { restores_in_position_order_ = true; }
    bool restores_in_position_order() const { return restores_in_position_order_; }

    // True if seq_add or seq_div found too few free cells to copy what the sequence shares. Those calls cannot report a
    // failure, so the sequence takes no new token until it is shifted successfully or removed.
    bool shift_failed(int32_t sequence) const { return shift_failed_[sequence]; }
    void set_shift_failed(int32_t sequence, bool failed) { shift_failed_[sequence] = failed && length(sequence) > 0; }

    std::vector<int32_t> sequences() const override;
    int32_t length(int32_t sequence) const override;
    Tail tail(int32_t sequence) const override;
    void runs(int32_t sequence, std::vector<ggml_paged_run> & out) const override;
    bool can_share() const override { return can_share_; }
    std::vector<int32_t> holders(int32_t block) const override;
    void fork(int32_t parent, int32_t child, int32_t length) override;
    void compact(const std::vector<int32_t> & running, int64_t new_blocks) noexcept override;
    void check() const override;

protected:
    void drop_after(int32_t sequence, int32_t length) override;
    int32_t whole_block(int32_t sequence, int32_t index) const override;
    void attach(int32_t sequence, int32_t block, const int32_t * tokens) override;
    void will_read(const std::vector<int32_t> & blocks) override { content_.will_read(blocks); }

private:
    friend class Placement;

    const std::vector<ggml_paged_run> & current_runs(int32_t sequence) const;
    void remove_expired(uint32_t cell);
    void reassign(int32_t sequence, const std::vector<KvBlocks::Copy> & copies);
    std::vector<bool> blocks_held_by(const std::vector<int32_t> & sequences) const;
    void move_to_start(const std::vector<int32_t> & sequences, int64_t new_blocks);

    // Moves the first of `sources` to the free `targets`, with their KV, their sequences and their places in the prefix
    // cache. Returns false if it moved none.
    bool move_blocks(const std::vector<int32_t> & sources, const std::vector<int32_t> & targets);

    void mark_stale(int32_t sequence, int32_t position);
    void check_indexer() const;

    // True if `position` has left the window of a sequence that ends at `last`, even if its drafts are rolled back.
    bool has_expired(int32_t sequence, int32_t position, int32_t last) const;

    // Caches a sequence's runs, so that a decode step does not walk all its cells. Appending a token, or removing one
    // from either end, updates the runs. Any other change marks them stale.
    struct CachedRuns {
        std::vector<ggml_paged_run> runs;
        bool stale = false;
    };

    llama_context & context_;
    llama_kv_cells & cells_;
    KvBlocks content_;
    Window attention_window_;
    std::shared_ptr<OnDemandMemory> on_demand_;
    CellTables * indexer_ = nullptr;
    CellTables * attention_tables_ = nullptr;
    int32_t * stale_from_ = nullptr; // [sequence]; only an indexer's tables may have this
    bool can_share_;
    bool needs_no_mask_ = false;
    bool mask_is_checked_ = false;
    bool keeps_whole_pool_ = false;
    bool has_cells_without_memory_ = false; // Restoring the whole cache can fill cells that the GPU cannot map.
    bool restores_in_position_order_ = false;
    mutable std::vector<CachedRuns> cached_runs_; // [sequence]
    std::vector<Tail> placed_tails_;              // [sequence], during a Placement
    std::vector<bool> shift_failed_;              // [sequence]

    // Maps each sequence that may have drafts in the latest batch to the last position that a rollback would keep.
    std::map<int32_t, int32_t> rollback_positions_;

    // The latest batch of each of these sequences may have overwritten keys that a rollback would need.
    std::set<int32_t> unprotected_;
};

} // namespace ggml_paged
