#pragma once

#include "cpp/llama/memory/cell_tables.h"
#include "cpp/server/slot_memory.h"

namespace ggml_paged {

// For slots whose KV is all in one pool, and follows from their tokens. They share through the prefix index, and a
// preempted one resumes from whatever is left of its blocks.
//
// KV from a slot's file, and all that is computed after it, is published in a scope of its own. So it is kept for later
// requests as stock keeps it, but never passes for computed KV and never reaches the store.
class IndexedMemory : public SlotMemory {
public:
    IndexedMemory(Slots & slots, const ServerSetup & setup, CellTables & tables);
    ~IndexedMemory() override;

    void adopt(int32_t slot, const Scope & scope) override;
    void account(int32_t slot) override;
    void on_seated(int32_t slot) override;
    void on_end(int32_t slot) override;
    void erase(int32_t slot) override;
    bool counts_shared_cells_apart() const override { return false; }
    void make_room(int64_t blocks) override;
    void note_token_seconds(double seconds) override;
    void save() override;
    void describe(ServerStats & stats) const override;

    int64_t available_blocks() const override { return tables_.pool().available_blocks(); }
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override;

private:
    void release(int32_t slot) override;
    bool is_moved(int32_t slot) const { return seats_[slot].origin == Seat::Origin::moved; }
    Prefix held_text(int32_t slot) const;
    Seat::Origin better_origin(const Request & request) const;
    void set_origin(Request & request, Seat::Origin origin);
    void publish_restored(int32_t slot);
    void log_warnings() const;
    void keep_common_prefix(const Request & request);
    void discard(const Prefix & text, int32_t spared);

    CellTables & tables_;
    bool has_published_restored_ = false;
};

} // namespace ggml_paged
