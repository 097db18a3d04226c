// Sets up the cache that all of llama-server's slots have in common: its groups, its snapshots, its swap space and its
// store.
#pragma once

#include "cpp/cache/block_tables.h"
#include "cpp/llama/memory/opaque_state.h"
#include "cpp/scheduler/kv_manager.h"
#include "cpp/server/memory/prompt_history.h"
#include "cpp/server/setup.h"

namespace ggml_paged {

class SlotCache {
public:
    // `setup` must outlive this object. Throws on a bad setup.
    explicit SlotCache(const ServerSetup & setup);
    SlotCache(const SlotCache &) = delete;
    SlotCache & operator=(const SlotCache &) = delete;
    ~SlotCache();

    const ServerSetup & setup() const { return setup_; }
    KvManager & kv() { return *kv_; }
    const KvManager & kv() const { return *kv_; }
    PromptHistory & history() { return *history_; }
    int64_t swap_bytes() const { return swap_bytes_; }

    // The model's own full-attention pool comes first, and then a draft model's. The list is empty if the index keeps
    // no blocks.
    const std::vector<CellTables *> & pools() const { return pools_; }

    // Returns the pool of the model's sliding window, or null.
    CellTables * window() const { return window_; }

    // These copy all of a slot's KV to host memory and back. They fail by returning nothing, and false.
    std::optional<std::string> copy_out(int32_t slot);
    bool copy_in(int32_t slot, const std::string & bytes);

    // Does CellTables::unshare_tail in every pool.
    void unshare_tail(int32_t slot);

    // Records how long a token takes to prefill, to weigh recomputing KV against reading it.
    void note_token_seconds(double seconds);

    // These do what the Coordinator's functions do, and log its warnings.
    void evict_until_free(int64_t blocks);
    void save();

    // Returns how much GPU memory is mapped on demand, or nothing if there is no such memory.
    std::optional<int64_t> on_demand_bytes() const;

    // Evicts every cached block, and gives the memory of the free blocks back.
    void release_memory();

    // Adds the figures of the pool's blocks, given the slots that are running, and those of the tiers below.
    void add_stats(ServerStats & stats, const std::vector<int32_t> & running) const;

private:
    void set_up_blocks();
    void set_up_whole_sequences();
    int64_t snapshot_budget(int64_t snapshot_bytes, int64_t share_of_swap) const;
    int64_t set_up_swap(int64_t snapshot_budget, const LlamaState * state);
    void log_warnings() const;

    const ServerSetup & setup_;
    int64_t swap_bytes_;
    int64_t swap_budget_ = 0; // The snapshots leave this much of swap_bytes_.
    CellTables * window_;
    OpaqueState whole_sequence_;
    std::vector<CellTables *> pools_;
    BlockTables no_pool_; // These tables lend their index to a model that has no pool.
    PrefixCache * index_;
    std::unique_ptr<KvManager> kv_;
    std::unique_ptr<PromptHistory> history_;
    int64_t bytes_out_ = 0;
    int64_t bytes_in_ = 0;
};

} // namespace ggml_paged
