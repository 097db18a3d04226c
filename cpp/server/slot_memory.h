#pragma once

#include "cpp/scheduler/runtime.h"
#include "cpp/server/slot_scheduler.h"

namespace ggml_paged {

// What we know of one slot.
struct Seat {
    // Only computed KV is known to be what its tokens would give again. Restored KV is, or follows, a file's, which
    // does not say how it was computed. Moved KV has been shifted.
    enum class Origin : uint8_t { computed, restored, moved };

    int task = -1;
    int parent = -1; // the task whose prompt this one forks from
    Origin parents_origin = Origin::computed;
    Request * request = nullptr; // null if the task is not scheduled, or not yet
    Scope scope;
    bool is_anyones = false; // restored from a file, which does not say whose it was, and not taken since
    Origin origin = Origin::computed;
    std::vector<std::vector<uint8_t>> parked; // while its KV is in host memory: a state for each context
    bool lost = false;                        // its KV, on the way out or back
};

// The slots' KV. Idle slots keep theirs until the room is needed. KV that cannot be computed again is parked.
class SlotMemory : public Runtime {
public:
    SlotMemory(Slots & slots, const ServerSetup & setup, int32_t blocks, int32_t block_size);

    int32_t blocks() const { return blocks_; }
    int32_t block_size() const { return block_size_; }
    int64_t blocks_of(int32_t tokens) const;
    Seat & seat(int32_t slot) { return seats_[slot]; }
    bool may_reuse(int32_t slot, const Scope & scope) const;

    // Whether the slot's KV must go when its request ends. A private request's stays only so that it can be saved.
    bool leaves_no_trace(int32_t slot) const { return !seats_[slot].scope.shares && !saves_slots_; }

    // Gives KV that was restored from a file to the scope of the first request that takes the slot.
    virtual void adopt(int32_t slot, const Scope & scope);

    // Empties a slot that is not running, and keeps its KV for later requests if that is possible.
    virtual void vacate(int32_t slot) { clear(slot); }
    void clear(int32_t slot);
    void unpark(int32_t slot);

    // Takes note of what the server has done to the slot. Sets a running request's `computed`.
    virtual void account(int32_t slot) = 0;

    // Of a request: it has its seat; the server turns to its prompt; it has ended, or its client has gone.
    virtual void on_seated(int32_t /*slot*/) {}
    virtual void on_prompt(int32_t /*slot*/) {}
    virtual void on_end(int32_t /*slot*/) {}

    // Empties an idle slot's cells, and leaves no copy. The server still lists its tokens.
    virtual void erase(int32_t slot);

    // Whether the server can move a slot's positions with no more room.
    virtual bool counts_shared_cells_apart() const = 0;

    // Makes that many of the available blocks free.
    virtual void make_room(int64_t /*blocks*/) {}
    virtual void note_token_seconds(double /*seconds*/) {}

    virtual void save() {}
    virtual void describe(ServerStats & stats) const;

    int32_t drafts_of(const Request & request) const override { return slots_.most_drafts(request.sequence); }
    bool evict_kept_request() override;

protected:
    // False in exact mode for KV that was shifted or read from a file, which computing it again might not give.
    bool may_outlive_its_request(int32_t slot) const;

    // Takes the slot's cells, in every context.
    virtual void release(int32_t slot) = 0;
    void park(int32_t slot);

    Slots & slots_;
    std::vector<Seat> seats_;
    int64_t swap_bytes_;

private:
    template <typename Predicate>
    std::optional<int32_t> least_recently_used(const Predicate & qualifies) const;
    void park_idle(int32_t slot);
    void drop_parked(int32_t slot);

    int32_t blocks_;
    int32_t block_size_;
    bool saves_slots_;
    bool exact_;
    int64_t parked_bytes_ = 0;
    int64_t bytes_out_ = 0;
    int64_t bytes_in_ = 0;
};

} // namespace ggml_paged
