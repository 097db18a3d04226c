#pragma once

#include "cpp/llama/cell_tables.h"
#include "cpp/llama/server/slot_memory.h"

namespace ggml_paged {

// For slots whose KV is all in one pool, and follows from their tokens. They share through the prefix index, and a
// preempted one resumes from whatever is left of its blocks.
class IndexedMemory : public SlotMemory {
public:
    IndexedMemory(Slots & slots, const ServerSetup & setup, CellTables & tables);
    ~IndexedMemory() override;

    void account(int32_t slot) override;
    void on_seated(int32_t slot) override;
    void on_end(int32_t slot) override;
    void erase(int32_t slot) override;
    bool counts_shared_cells_apart() const override { return false; }
    void make_room(int64_t blocks) override;
    void note_token_seconds(double seconds) override;
    void describe(ServerStats & stats) const override;

    int64_t available_blocks() const override { return tables_.pool().available_blocks(); }
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override;

private:
    void release(int32_t slot) override;
    bool is_computed(int32_t slot) const { return seats_[slot].origin == Seat::Origin::computed; }
    void keep_common_prefix(const Request & request);
    void discard(const Prefix & text, int32_t spared);

    CellTables & tables_;
};

} // namespace ggml_paged
