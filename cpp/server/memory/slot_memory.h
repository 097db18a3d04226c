// The KV of llama-server's slots, as the Planner's KvManager. An idle slot keeps its KV until the blocks are needed. KV
// that cannot be recomputed is swapped out to host memory whole. IndexedMemory and StockMemory implement the rest.
#pragma once

#include "cpp/scheduler/kv_manager.h"
#include "cpp/server/slot_scheduler.h"

namespace ggml_paged {

class CellTables;

// What the policy records about one slot.
struct SlotState {
    // Only computed KV is known to equal what its tokens would give again. Restored KV comes from a slot's file, which
    // does not say how it was computed, or was computed after such KV. Altered KV has been through a context shift or
    // --cache-reuse, or was computed under an activated LoRA.
    enum class Origin : uint8_t { computed, restored, altered };

    int task = -1;
    // With n > 1, `parent` is the task whose prompt this slot copies, and `parent_origin` is the origin of that
    // prompt's KV.
    int parent = -1;
    Origin parent_origin = Origin::computed;
    // This is null while the planner does not schedule the task.
    Request * request = nullptr;
    Scope scope;
    // True from a restore until the first request has cut the KV back to its prompt.
    bool is_from_file = false;

    // This is the last request's prefix as it was published. It is kept only if slots can be erased.
    Prefix published;

    // These are copied from the SlotTask.
    int32_t max_reuse = INT32_MAX;
    int32_t min_shifted_run = 0;

    // If the server is about to shift runs of the slot's KV into place, the request will start after this many tokens.
    int32_t tokens_after_shifting = 0;

    // True if the KV has just been swapped in, and so shares no cell.
    bool owns_cells = false;

    Origin origin = Origin::computed;
    // While the KV is swapped out, this holds the saved sequence of each context.
    std::vector<std::vector<uint8_t>> swapped;

    // True if swapping the KV out or in has failed.
    bool lost = false;
};

class SlotMemory : public KvManager {
public:
    SlotMemory(Slots & slots, const ServerSetup & setup, int32_t block_size);

    int32_t blocks() const { return blocks_; }
    int32_t block_size() const { return block_size_; }
    int64_t blocks_of(int32_t tokens) const;
    SlotState & state(int32_t slot) { return states_[slot]; }
    bool may_reuse(int32_t slot, const Scope & scope) const;

    // True if the slot's KV must be dropped when its request ends. A private request's KV stays only if it may be
    // saved.
    bool must_clear_on_end(int32_t slot) const { return !states_[slot].scope.shares && !saves_slots_; }

    // The SlotScheduler calls this before a request takes the idle slot.
    virtual void before_launch(int32_t /*slot*/) {}

    // Empties a slot that is not running, and keeps its KV for later requests if that is possible.
    virtual void evict_slot(int32_t slot) { clear(slot); }

    // Empties the slot, and makes the server forget its tokens.
    void clear(int32_t slot);

    // Copies the slot's KV back from host memory, if it is there. Sets `lost` on failure.
    void swap_in(int32_t slot);

    // Takes note of what the server has done to the slot, and sets a running request's `computed`.
    virtual void sync(int32_t slot) = 0;

    // The SlotScheduler calls this when the slot's request has been added to the planner.
    virtual void on_start(int32_t /*slot*/) {}

    // The SlotScheduler calls this when the server is about to look at the request's prompt.
    virtual void on_prompt(int32_t /*slot*/) {}

    // The SlotScheduler calls this when the request has ended, or its client has gone.
    virtual void on_end(int32_t /*slot*/) {}

    // Empties an idle slot's cells, and leaves no copy. The server still lists the slot's tokens.
    virtual void erase(int32_t slot);

    // The SlotScheduler calls this after each step in which the request runs and its context is due to be shifted. If
    // the result is true, the request must be stopped and started again first.
    virtual bool prepare_shift(int32_t slot) = 0;

    // The server has just shifted the slot's context. Throws if the slot then lacks keys that it attends to.
    virtual void on_shift(int32_t slot) = 0;

    // Evicts cached blocks until that many are free.
    virtual void evict_until_free(int64_t /*blocks*/) {}

    // Records how long a token takes to prefill, to weigh recomputing KV against reading it.
    virtual void note_token_seconds(double /*seconds*/) {}

    // Writes the indexed prefixes to the store, if there is one.
    virtual void save() {}
    virtual void add_stats(ServerStats & stats) const;

    int32_t drafts_of(const Request & request) const override { return slots_.max_drafts(request.sequence); }
    int32_t max_step_tokens() const override;
    bool evict_kept_request() override;

protected:
    // False in exact mode for altered or restored KV, because recomputing it might give other bits.
    bool is_reusable(int32_t slot) const;

    // Frees the slot's cells in every context.
    virtual void release(int32_t slot) = 0;

    // Copies the slot's KV to host memory, and frees its cells. Sets `lost` on failure.
    void swap_out(int32_t slot);

    Slots & slots_;
    std::vector<SlotState> states_;
    int64_t swap_bytes_;
    bool saves_slots_;
    CellTables * window_; // This is the pool of the model's sliding window, or null.

private:
    template <typename Predicate>
    std::optional<int32_t> least_recently_used(const Predicate & qualifies) const;
    void swap_out_idle(int32_t slot);
    void drop_swapped(int32_t slot);

    int32_t blocks_;
    int32_t block_size_;
    bool exact_;
    int64_t swapped_bytes_ = 0;
    int64_t bytes_out_ = 0;
    int64_t bytes_in_ = 0;
};

} // namespace ggml_paged
