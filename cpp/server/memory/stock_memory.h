// For a memory that we cannot describe to the prefix index. A prompt is reused as in stock, from the slot's own KV or
// from the server's prompt cache, but only within its scope. A preempted slot is swapped out whole.
//
// Each slot's tokens count against the pool even if `n` answers share them, because a checkpoint, a context shift or
// a swap unshares them. So whatever fits this count fits every KV cache of every context.
#pragma once

#include "cpp/server/memory/slot_memory.h"

struct llama_model;

namespace ggml_paged {

class StockMemory : public SlotMemory {
public:
    // `reason` says why the index is not used.
    StockMemory(Slots & slots, const ServerSetup & setup, int32_t block_size, const char * reason);

    void evict_slot(int32_t slot) override;
    void sync(int32_t slot) override;
    void on_prompt(int32_t slot) override;
    void on_end(int32_t slot) override;
    bool prepare_shift(int32_t slot) override;
    void on_shift(int32_t slot) override;
    void add_stats(ServerStats & stats) const override;

    int64_t available_blocks() const override { return blocks() - counted_blocks_; }
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override;

private:
    struct Count {
        int64_t blocks = 0;
        // This excludes the current batch's tokens, which Status::kv_tokens already includes.
        int32_t computed = 0;
    };

    void release(int32_t slot) override;
    void set_count(int32_t slot, Count count);
    int64_t blocks_to_start(const Request & request) const;
    int32_t common_tokens(const Request & request) const;
    bool uses_prompt_cache(int32_t slot) const {
        return states_[slot].scope.shares && states_[slot].scope.salt.empty();
    }
    void save_to_prompt_cache(int32_t slot);
    CachedPrompt best_cached_prompt(int32_t slot) const;
    int32_t resumable_length(int32_t slot, int32_t tokens) const;
    bool can_resume_from(const Slots::Checkpoint & checkpoint, int32_t slot, int32_t tokens) const;
    void drop_incomplete_state(const Request & request);
    bool try_evict_for(int32_t slot, int32_t tokens);

    const llama_model & model_;
    bool reads_checkpoints_;
    std::vector<Count> counts_; // [slot]
    int64_t counted_blocks_ = 0;
};

} // namespace ggml_paged
