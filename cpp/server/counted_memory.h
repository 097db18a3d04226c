#pragma once

#include "cpp/server/slot_memory.h"

namespace ggml_paged {

// For slots that keep more than one pool's blocks: a sliding window, a recurrent state, a draft's KV, images. A
// preempted one is parked whole. They share by way of the server's own reuse, which knows where every layer can go on.
//
// Each slot's tokens count as its own, shared or not, because a checkpoint, a shift or a return from parking unshares
// them. So whatever fits the count fits every cache of every context.
class CountedMemory : public SlotMemory {
public:
    CountedMemory(Slots & slots, const ServerSetup & setup, int32_t block_size);

    void vacate(int32_t slot) override;
    void account(int32_t slot) override;
    void on_prompt(int32_t slot) override;
    void on_end(int32_t slot) override;
    bool counts_shared_cells_apart() const override { return true; }
    void describe(ServerStats & stats) const override;

    int64_t available_blocks() const override { return blocks() - counted_blocks_; }
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override;

private:
    struct Count {
        int64_t blocks = 0;
        int32_t computed = 0; // before this step: the server lists a token once it is in the batch
    };

    void release(int32_t slot) override;
    void set_count(int32_t slot, Count count);
    int64_t blocks_to_start(const Request & request) const;
    int32_t lendable(int32_t from, const Request & request) const;
    bool uses_stash(int32_t slot) const { return seats_[slot].scope.shares && seats_[slot].scope.salt.empty(); }
    void stash(int32_t slot);
    void keep_sound_state(const Request & request);
    bool find_room_for(int32_t slot, int32_t tokens);

    std::vector<Count> counts_; // [slot]
    int64_t counted_blocks_ = 0;
};

} // namespace ggml_paged
