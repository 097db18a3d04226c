// Sharing by blocks, for slots whose KV is all in one pool and follows from their tokens. The slots share through the
// prefix index, and a preempted request resumes from whatever is left of its blocks.
//
// KV from a slot's file, and all that is computed after it, is published in a scope of its own. So later requests reuse
// it, as in stock, but it never passes for computed KV and never reaches the store.
#pragma once

#include "cpp/llama/memory/cell_tables.h"
#include "cpp/server/slot_memory.h"

namespace ggml_paged {

class IndexedMemory : public SlotMemory {
public:
    IndexedMemory(Slots & slots, const ServerSetup & setup, CellTables & tables);
    ~IndexedMemory() override;

    void claim(int32_t slot, const Scope & scope) override;
    void sync(int32_t slot) override;
    void on_start(int32_t slot) override;
    void on_end(int32_t slot) override;
    void erase(int32_t slot) override;
    bool counts_shared_cells_twice() const override { return false; }
    void evict_until_free(int64_t blocks) override;
    void note_token_seconds(double seconds) override;
    void save() override;
    void add_stats(ServerStats & stats) const override;

    int64_t available_blocks() const override { return tables_.pool().available_blocks(); }
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override;

private:
    void release(int32_t slot) override;
    bool is_shifted(int32_t slot) const { return states_[slot].origin == SlotState::Origin::shifted; }
    Prefix held_prefix(int32_t slot) const;
    SlotState::Origin better_origin(const Request & request) const;
    void set_origin(Request & request, SlotState::Origin origin);
    void publish_restored(int32_t slot);
    void log_warnings() const;
    void keep_common_prefix(const Request & request);
    void discard(const Prefix & prefix, int32_t spared);

    CellTables & tables_;
    bool has_published_restored_ = false;
};

} // namespace ggml_paged
