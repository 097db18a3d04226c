#include "cpp/server/memory/slot_cache.h"

#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/pool_size.h"

#include <llama-impl.h>
#include <llama-model.h>

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr double mib = 1 << 20;

// One chat leaves snapshots at its last message, near the end of its prompt, and at the end of its answer.
constexpr int64_t snapshots_of_a_chat = 3;

LlamaState::Extra drafter_state_of(Slots & slots) {
    return {[&slots](int32_t slot) { return slots.drafter_state(slot); },
            [&slots](int32_t slot, int32_t, const std::string & bytes) { slots.set_drafter_state(slot, bytes); }};
}

// Stock keeps checkpoints for each slot even without a prompt cache, so then each slot gets room for a chat's, as
// far as memory allows.
int64_t snapshot_budget(const LlamaState & state, const ServerSetup & setup, int64_t swap_bytes, const Slots & slots) {
    if (setup.options.snapshot_mib >= 0) {
        return int64_t{setup.options.snapshot_mib} << 20;
    }
    const int64_t share = state.pools().empty() ? swap_bytes : swap_bytes / (state.is_required() ? 2 : 8);
    const int64_t chat = snapshots_of_a_chat * state.max_size();
    return std::max(chat, swap_bytes > 0 ? share : std::min(chat * slots.count(), room_for_swap(slots.contexts())));
}

} // namespace

const char * why_not_indexed(const Slots & slots, const ServerSetup & setup) {
    if (setup.makes_decisions) {
        return "a decision model's prompts have rules of their own";
    }
    for (const llama_context * context : slots.contexts()) {
        if (const char * reason = LlamaState::why_not_indexed(*context)) {
            return reason;
        }
    }
    const LlamaState state(slots.contexts());
    if (llama_get_model(slots.contexts().back())->arch_name() == "eagle3" &&
        (state.is_required() || setup.has_projector)) {
        return "an EAGLE3 draft model stays a token behind, which a snapshot cannot describe";
    }
    return state.why_windows_may_not_fit(slots.drafters() != nullptr);
}

SlotCache::SlotCache(Slots & slots, const ServerSetup & setup, int32_t block_size, int64_t swap_bytes)
    : SlotCache(std::make_unique<LlamaState>(slots.contexts(), drafter_state_of(slots)), setup, block_size, swap_bytes,
                slots) {}

SlotCache::SlotCache(std::unique_ptr<LlamaState> state, const ServerSetup & setup, int32_t block_size,
                     int64_t swap_bytes, const Slots & slots)
    : pools_(state->pools()), no_pool_(1, block_size),
      index_(pools_.empty() ? no_pool_.prefixes() : pools_[0]->prefixes()),
      coordinator_(index_, {pools_.begin(), pools_.end()}) {
    const bool takes_snapshots = state->is_required() || setup.has_projector;
    const int64_t budget = takes_snapshots ? snapshot_budget(*state, setup, swap_bytes, slots) : 0;
    const bool has_own_budget = setup.options.snapshot_mib >= 0;
    set_up_swap(*state, setup, has_own_budget ? swap_bytes : std::max<int64_t>(0, swap_bytes - budget));
    for (CellTables * pool : pools_) {
        pool->restore_in_position_order();
    }
    if (state->is_required()) {
        LLAMA_LOG_WARN(
            "ggml-paged: prefixes are reused through snapshots of up to %.1f MiB each, in %.0f MiB of host memory\n",
            static_cast<double>(state->max_size()) / mib, static_cast<double>(budget) / mib);
    }
    if (takes_snapshots) {
        index_.set_snapshots(std::move(state), budget);
    }
}

// The snapshots' state refers to the slots, and the pool may outlive them.
SlotCache::~SlotCache() {
    index_.set_snapshots(nullptr, 0);
}

// Each pool gets a share of the host memory that holds as many blocks as the others' shares.
void SlotCache::set_up_swap(const LlamaState & state, const ServerSetup & setup, int64_t host_bytes) {
    size_t block_bytes = 0;
    for (const CellTables * pool : pools_) {
        block_bytes += pool->content().block_bytes();
    }
    std::shared_ptr<StoreFolder> folder;
    const auto set_swap = [&](PrefixCache & index, const KvBlocks & content, const std::string & model_id) {
        ggml_paged_swap_params params = content.swap_params();
        const double share =
            pools_.empty() ? 0 : static_cast<double>(params.block_bytes) / static_cast<double>(block_bytes);
        params.host_bytes = static_cast<int64_t>(share * static_cast<double>(host_bytes));
        if (!setup.options.store.empty()) {
            params.store_path = setup.options.store.c_str();
            params.store_bytes = int64_t{setup.options.store_mib} << 20;
            params.model_id = model_id.c_str();
        }
        Swap & swap = index.set_swap(params, folder);
        swap.always_use_host(); // Stock's prompt cache does not weigh a copy against recomputing either.
        folder = swap.store() != nullptr ? swap.store()->folder() : nullptr;
    };
    set_swap(index_, pools_.empty() ? KvBlocks::none() : pools_[0]->content(), setup.model_id);
    for (size_t i = 1; i < pools_.size(); ++i) {
        set_swap(pools_[i]->prefixes(), pools_[i]->content(), setup.model_id + ", " + state.id_of(*pools_[i]));
    }
}

void SlotCache::unshare_tail(int32_t slot) {
    for (CellTables * pool : pools_) {
        pool->unshare_tail(slot);
    }
}

void SlotCache::note_token_seconds(double seconds) {
    for (CellTables * pool : pools_) {
        pool->prefixes().swap()->note_token_seconds(seconds);
    }
}

void SlotCache::log_warnings() const {
    while (const char * warning = coordinator_.take_warning()) {
        LLAMA_LOG_WARN("ggml-paged: %s\n", warning);
    }
}

void SlotCache::add_stats(ServerStats & stats, const std::vector<int32_t> & running) const {
    ggml_paged_cache_stats tiers{};
    index_.add_to(tiers);
    stats.store_bytes = tiers.store_bytes;
    stats.snapshots = tiers.snapshots;
    stats.snapshot_bytes = tiers.snapshot_bytes;
    stats.snapshot_budget_bytes = index_.snapshots() != nullptr ? index_.snapshots()->max_bytes() : 0;
    for (const CellTables * pool : pools_) {
        pool->prefixes().add_to(tiers);
        stats.swap_bytes += tiers.host_bytes;
        stats.swapped_out_bytes += tiers.swapped_out_bytes;
        stats.swapped_in_bytes += tiers.swapped_in_bytes;
    }
    if (pools_.empty()) {
        stats.free_blocks = stats.blocks;
        return;
    }

    const Pool & pool = pools_[0]->pool();
    std::vector<ggml_paged_run> runs;
    for (const int32_t slot : running) {
        pools_[0]->runs(slot, runs);
    }
    std::vector<bool> is_used(pool.blocks());
    for (const ggml_paged_run & run : runs) {
        for (int32_t block = run.slot / pool.block_size(); block <= (run.slot + run.length - 1) / pool.block_size();
             ++block) {
            stats.used_blocks += is_used[block] ? 0 : 1;
            is_used[block] = true;
        }
    }
    stats.free_blocks = pool.free_blocks();
}

} // namespace ggml_paged
