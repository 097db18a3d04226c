// Sharing by slots, for a model whose memory is more than one pool's blocks: a sliding window, a recurrent state, a
// draft model's KV, images. A preempted slot is swapped out whole. A prompt starts from a copy of another slot or from
// the server's prompt cache, and the server's own reuse then finds a point from which every layer can resume.
//
// Each slot's tokens count against the pool whether they are shared or not, because a checkpoint, a context shift or a
// swap unshares them. So whatever fits this count fits every KV cache of every context.
#pragma once

#include "cpp/server/slot_memory.h"

struct llama_model;

namespace ggml_paged {

class CountedMemory : public SlotMemory {
public:
    CountedMemory(Slots & slots, const ServerSetup & setup, int32_t block_size);

    void evict_slot(int32_t slot) override;
    void sync(int32_t slot) override;
    void on_prompt(int32_t slot) override;
    void on_end(int32_t slot) override;
    bool counts_shared_cells_twice() const override { return true; }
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
    int32_t shareable_tokens(int32_t from, const Request & request) const;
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
