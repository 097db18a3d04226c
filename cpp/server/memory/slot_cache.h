// Sets up the prefix index for llama-server: its groups, its snapshots, its swap space and its store.
#pragma once

#include "cpp/cache/block_tables.h"
#include "cpp/cache/coordinator.h"
#include "cpp/llama/memory/llama_state.h"
#include "cpp/server/setup.h"
#include "cpp/server/slots.h"

namespace ggml_paged {

// Returns why the server's memory cannot go through the prefix index, or null if it can.
const char * why_not_indexed(const Slots & slots, const ServerSetup & setup);

class SlotCache {
public:
    // `swap_bytes` of host memory are divided between evicted blocks and snapshots. Throws on a bad setup.
    SlotCache(Slots & slots, const ServerSetup & setup, int32_t block_size, int64_t swap_bytes);
    SlotCache(const SlotCache &) = delete;
    SlotCache & operator=(const SlotCache &) = delete;
    ~SlotCache();

    Coordinator & coordinator() { return coordinator_; }

    // The model's own full-attention pool comes first, and then a draft model's. A recurrent model has none.
    const std::vector<CellTables *> & pools() const { return pools_; }

    // Does CellTables::unshare_tail in every pool.
    void unshare_tail(int32_t slot);

    void note_token_seconds(double seconds);
    void log_warnings() const;

    // Adds the figures of the pool's blocks, given the slots whose requests are running, and those of the tiers below.
    void add_stats(ServerStats & stats, const std::vector<int32_t> & running) const;

private:
    SlotCache(std::unique_ptr<LlamaState> state, const ServerSetup & setup, int32_t block_size, int64_t swap_bytes,
              const Slots & slots);
    void set_up_swap(const LlamaState & state, const ServerSetup & setup, int64_t host_bytes);

    std::vector<CellTables *> pools_;
    BlockTables no_pool_; // These tables lend their index to a model that has no pool.
    PrefixCache & index_;
    Coordinator coordinator_;
};

} // namespace ggml_paged
