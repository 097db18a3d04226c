// The KV of one of llama-server's slots, from a request's arrival until the KV is evicted. Only this class decides what
// becomes of it between the server's batches. The KvManager does for it all that involves the prefix index.
//
// 1. A task takes the slot. KV of another scope is evicted (before_launch, on_launch).
// 2. The task becomes a request. The slot's KV is cut back to what the prompt has in common with it (on_request).
// 3. The planner admits the request, which starts from the slot's KV or the index's, whichever is longer (start).
// 4. After each step, the KvManager publishes what has been computed (sync).
// 5. If the request is preempted, it leaves its KV to the index, or swaps it out if the index cannot have it (stop). It
//    later goes through step 3 again. A context shift also passes this way, to get cells of its own (prepare_shift).
// 6. The request ends, and the idle slot keeps its KV (on_end) until another task takes the slot, or until the blocks
//    are needed (give_up_blocks). The index may still have that KV afterwards.
#pragma once

#include "cpp/scheduler/planner.h"
#include "cpp/server/memory/slot_cache.h"
#include "cpp/server/memory/window_refill.h"
#include "cpp/server/slots.h"

namespace ggml_paged {

class SlotKv {
public:
    // All that a request computes on top of the slot's KV is in the same state as that KV.
    enum class State : uint8_t {
        empty,

        // The KV equals what its tokens would give again. It is published in the request's scope.
        computed,

        // The KV comes from a slot's file, which does not say how it was computed. It is published in a scope of its
        // own, so that later requests reuse it as in stock, but it never reaches the store.
        restored,

        // The KV does not follow from its tokens, so it is never published or recomputed. A context shift or
        // --cache-reuse has moved it. An activated LoRA and non-causal attention have the same effect.
        shifted,

        // The KV is in host memory. It comes back in the state that it had before.
        swapped,

        // Swapping has failed. The slot's request must fail too, and the slot be cleared.
        lost,
    };

    // The arguments must outlive this object.
    SlotKv(int32_t slot, Slots & slots, SlotCache & cache, const Planner & planner);

    State state() const { return state_; }
    const Scope & scope() const { return owner_.scope; }
    int64_t swapped_bytes() const { return static_cast<int64_t>(swapped_.size()); }

    // True if a request of this scope may reuse the KV.
    bool may_reuse(const Scope & scope) const;

    // True if --cache-reuse can shift the KV. That needs every layer to have all of the slot's tokens.
    bool can_shift(const Prefix & prompt) const;

    // Returns how many of the prompt's tokens the index has in the slot's scope.
    int32_t indexed_tokens(const Prefix & prompt) const;

    // These are called as a task takes the slot: before the server sees it, and after.
    void before_launch(const Scope & scope);
    void on_launch(const Scope & scope);

    // The server has just given the slot a copy of its parent's KV, which is in this state.
    void on_fork(State parents_state) { state_ = parents_state; }

    // Prepares the KV for a new request, whose prefix has no scope yet. Returns that prefix with the scope under which
    // the request searches the index and publishes.
    Prefix on_request(const Request & request, const SlotTask & task);

    // Returns how many of the slot's tokens are the start of `prompt`, whatever its scope.
    int32_t common_tokens(const Prefix & prompt) const;

    // The server has forked this running request from its parent's prompt, so the planner does not start it.
    void start_forked(Request & request) { start(request, continuing(cache().length(slot_))); }

    // These serve the functions of SequenceOwner.
    Start find_start(const Request & request) const;
    void start(Request & request, Start start);
    void stop(Request & request);
    int64_t blocks_for(const Request & request, int32_t tokens) const;

    // Call it when the server is about to look at the request's prompt. Returns what the request reuses.
    CacheReport before_prompt(Request & request);

    // Takes note of what the server has done to the slot. `request` is null if the planner has none for the slot.
    void sync(Request * request);

    // Call it after each step in which the request runs and its context is due to be shifted. If the result is true,
    // the request must be stopped and started again first.
    bool prepare_shift(Request & request);

    // The server has just shifted the slot's context. Throws if the slot then lacks keys that it attends to.
    void on_shift(const Request & request);

    // The slot's task has ended, or its client has gone.
    void on_end(const Request * request);

    // Frees the blocks of a slot that is idle, or whose request has yet to start.
    void give_up_blocks();

    // If the index keeps whole sequences in place of blocks, this gives it a copy of the KV, and returns true. It does
    // not if the KV may not be published.
    bool take_sequence_snapshot();

    // These empty the slot. `evict` first makes sure that the index has the KV, and `clear` does not. `erase` removes
    // the KV from the index and the store too, and leaves it to the server to forget the slot's tokens.
    void evict();
    void clear();
    void erase();

    // Copies swapped KV back. The blocks that it needs must be available.
    void swap_in();

    // The server is about to restore the empty slot from a file of this scope.
    void before_restore(const Scope & scope);

private:
    Coordinator & cache() const { return shared_.kv().cache(); }
    State origin() const;
    bool follows_from_tokens() const { return state_ == State::computed || state_ == State::restored; }
    bool is_reusable() const;
    bool is_publishable() const;
    Prefix in_scope(Prefix prefix, State origin) const;
    Prefix held_prefix() const { return in_scope(slots_.held(slot_), origin()); }
    int32_t reusable_tokens(const Request & request) const;
    int32_t indexed_tokens(const Request & request, State origin) const;
    int32_t tokens_in_use(const Prefix & prefix) const;
    int32_t measure(const Slots::Status & status) const;
    Start continuing(int32_t tokens, int64_t blocks = 0) const { return {{tokens, blocks, slot_}}; }
    void publish_restored();
    bool try_keep_for_shifting(const Request & request, int32_t min_run);
    void snapshot_if_mostly_lost(int32_t kept_tokens);
    bool shifts_shared_cells(const Request & request) const;
    int32_t keep_common_tokens(const Request & request);
    State better_origin(const Request & request, int32_t own, int32_t held) const;
    void add_to_history(const Request & request);
    void remember_prefix(const Request & request);
    void swap_out();
    void drop();

    int32_t slot_;
    Slots & slots_;
    SlotCache & shared_;
    const Planner & planner_;
    SlotOwner & owner_; // This outlasts a sleep, so that a slot can still be erased from the store after one.

    State state_ = State::empty;
    State state_before_swap_ = State::empty;
    std::string swapped_;

    // True from a restore until the first request has cut the KV back to its prompt.
    bool is_from_file_ = false;

    // If the server is about to shift runs of the KV into place, the request will start after this many tokens.
    int32_t tokens_after_shifting_ = 0;

    // These belong to the latest request.
    bool counts_as_shifted_ = false; // An activated LoRA or non-causal attention applies.
    bool owns_cells_ = false;        // No other slot shares a cell with this one, so a context shift is safe.
    PromptHistory::Reuse reuse_;
    ContextShift shift_{}; // This has SlotTask's `kept_tokens` and `dropped_tokens`.
    WindowRefill refill_;  // This keeps the keys that the next context shift brings back into a sliding window.
};

} // namespace ggml_paged
