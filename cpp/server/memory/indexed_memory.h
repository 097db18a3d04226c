// The slots share through the prefix index, and a preempted request resumes from whatever is left of its blocks and
// its snapshot.
//
// KV from a slot's file, and all that is computed after it, is published in a scope of its own. So later requests reuse
// it, as in stock, but it never passes for computed KV and never reaches the store. Altered KV is never published.
#pragma once

#include "cpp/server/memory/slot_cache.h"
#include "cpp/server/memory/slot_memory.h"
#include "cpp/server/memory/window_refill.h"

namespace ggml_paged {

class IndexedMemory : public SlotMemory {
public:
    IndexedMemory(Slots & slots, const ServerSetup & setup, int32_t block_size);
    ~IndexedMemory() override;

    void before_launch(int32_t slot) override;
    void sync(int32_t slot) override;
    void on_start(int32_t slot) override;
    void on_prompt(int32_t slot) override;
    void on_end(int32_t slot) override;
    void erase(int32_t slot) override;
    bool prepare_shift(int32_t slot) override;
    void on_shift(int32_t slot) override;
    void evict_until_free(int64_t blocks) override;
    void note_token_seconds(double seconds) override { slot_cache_.note_token_seconds(seconds); }
    void save() override;
    void add_stats(ServerStats & stats) const override;

    Coordinator * cache() override { return &cache_; }
    int64_t available_blocks() const override { return std::min<int64_t>(cache_.available_blocks(), blocks()); }
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override;

private:
    void release(int32_t slot) override { cache_.release(slot); }
    int32_t keep_common_tokens(const Request & request);
    bool is_altered(int32_t slot) const { return states_[slot].origin == SlotState::Origin::altered; }
    Prefix held_prefix(int32_t slot) const;
    int32_t common_tokens(const Request & request) const;
    int32_t indexed_tokens(const Request & request, SlotState::Origin origin) const;
    bool try_keep_for_shifting(const Request & request);
    bool shifts_shared_cells(int32_t slot) const;
    int64_t blocks_to_shift(const Request & request) const;
    SlotState::Origin better_origin(const Request & request, int32_t own, int32_t held) const;
    void set_origin(Request & request, SlotState::Origin origin);
    void publish_restored(int32_t slot);
    void take_up_kv(Request & request, const Start & start);
    int32_t tokens_in_use(const Prefix & prefix) const;
    void remember_prefix(int32_t slot);

    SlotCache slot_cache_;
    Coordinator & cache_;
    std::vector<WindowRefill> refills_; // [slot]
    bool has_published_restored_ = false;
};

} // namespace ggml_paged
