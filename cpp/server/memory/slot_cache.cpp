#include "cpp/server/memory/slot_cache.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/options.h"
#include "cpp/llama/paged_context.h"
#include "cpp/llama/pool_size.h"

#include <llama-impl.h>

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr double mib = 1 << 20;

// One chat leaves snapshots at its last message, near the end of its prompt, and at the end of its answer.
constexpr int64_t snapshots_of_a_chat = 3;

DrafterState drafter_state_of(Drafters * drafters) {
    if (drafters == nullptr) {
        return {};
    }
    return {[drafters](int32_t slot) { return drafters->state(slot); },
            [drafters](int32_t slot, const std::string & bytes) { drafters->set_state(slot, bytes); }};
}

// By default the swap space is as large as stock's prompt cache, whose place it takes, if memory allows.
int64_t swap_bytes_for(const ServerSetup & setup) {
    if (setup.options.swap_mib >= 0) {
        return int64_t{setup.options.swap_mib} << 20;
    }
    const int64_t cache_ram = setup.cache_ram_mib < 0 ? INT64_MAX : int64_t{setup.cache_ram_mib} << 20;
    // Snapshots that have a budget of their own are not taken out of the swap space.
    const int64_t snapshots = int64_t{std::max(setup.options.snapshot_mib, 0)} << 20;
    return std::clamp<int64_t>(room_for_swap(setup.contexts) - snapshots, 0, cache_ram);
}

// Slots compete for cells only in a unified cache of full attention. In any other memory each has cells of its own.
int32_t blocks_in(const ServerSetup & setup, bool has_pools, int32_t block_size) {
    int64_t blocks = INT32_MAX;
    for (llama_context * context : setup.contexts) {
        const bool is_unified = (has_pools || setup.why_opaque != nullptr) && llama_get_memory(context) != nullptr &&
                                llama_n_ctx_seq(context) == llama_n_ctx(context) &&
                                !llama_model_is_recurrent(llama_get_model(context));
        const auto per_slot = ceil_div<int64_t>(llama_n_ctx_seq(context), block_size);
        blocks = std::min(blocks, per_slot * (is_unified ? 1 : setup.slots));
    }
    return static_cast<int32_t>(blocks);
}

CellTables * window_of(const llama_context & context) {
    const PagedContext * paged = PagedContext::of(context);
    CellTables * last = paged != nullptr && paged->has_pools() ? paged->pools().back().get() : nullptr;
    return last != nullptr && last->attention_window().slides() ? last : nullptr;
}

size_t block_bytes_of(const std::vector<CellTables *> & pools) {
    size_t bytes = 0;
    for (const CellTables * pool : pools) {
        bytes += pool->content().block_bytes();
    }
    return bytes;
}

} // namespace

SlotCache::SlotCache(const ServerSetup & setup)
    : setup_(setup), swap_bytes_(swap_bytes_for(setup)), window_(window_of(*setup.contexts[0])),
      whole_sequence_(setup.contexts, OpaqueState::Part::whole, drafter_state_of(setup.drafters)),
      no_pool_(1, default_options().block_size), index_(&no_pool_.prefixes()) {
    const char * why_no_reuse = why_not_indexed(*setup.contexts[0]);
    if (why_no_reuse != nullptr && !setup.options.store.empty()) {
        fail(GGML_PAGED_UNSUPPORTED, "--kv-store needs the prefix index, which is off, because ", why_no_reuse);
    }
    if (setup.why_opaque == nullptr) {
        set_up_blocks();
    } else {
        LLAMA_LOG_WARN("ggml-paged: %s, because %s\n",
                       why_no_reuse != nullptr ? "no prompt is reused" : "prompts are reused through whole sequences",
                       setup.why_opaque);
        set_up_whole_sequences();
    }
    kv_ = std::make_unique<KvManager>(
        Coordinator(*index_, {pools_.begin(), pools_.end()}, blocks_in(setup, !pools_.empty(), index_->block_size())),
        llama_n_batch(setup.contexts[0]), why_no_reuse == nullptr);
    history_ = std::make_unique<PromptHistory>(kv_->cache(), swap_bytes_);
}

// The snapshots' state refers to the drafters, and the pool may outlive them.
SlotCache::~SlotCache() {
    index_->set_snapshots(nullptr, 0);
}

void SlotCache::set_up_blocks() {
    auto state = std::make_unique<LlamaState>(setup_.contexts, drafter_state_of(setup_.drafters));
    pools_ = state->pools();
    index_ = pools_.empty() ? index_ : &pools_[0]->prefixes();
    const bool takes_snapshots = state->is_required() || setup_.has_projector;
    const int64_t share = pools_.empty() ? swap_bytes_ : swap_bytes_ / (state->is_required() ? 2 : 8);
    const int64_t budget = takes_snapshots ? snapshot_budget(state->max_size(), share) : 0;
    swap_budget_ = set_up_swap(budget, state.get());
    for (CellTables * pool : pools_) {
        pool->restore_in_position_order();
    }
    if (state->is_required()) {
        LLAMA_LOG_WARN(
            "ggml-paged: prefixes are reused through snapshots of up to %.1f MiB each, in %.0f MiB of host memory\n",
            static_cast<double>(state->max_size()) / mib, static_cast<double>(budget) / mib);
    }
    if (takes_snapshots) {
        index_->set_snapshots(std::move(state), budget);
    }
}

void SlotCache::set_up_whole_sequences() {
    const int64_t budget =
        whole_sequence_.is_required() ? snapshot_budget(whole_sequence_.max_size(), swap_bytes_ / 2) : 0;
    swap_budget_ = set_up_swap(budget, nullptr);
    keep_whole_sequences(*index_, setup_.contexts, swap_budget_, budget, drafter_state_of(setup_.drafters));
    // Blocks are only counted, so the planner would not see a pool shrink.
    for (const llama_context * context : setup_.contexts) {
        if (const PagedContext * paged = PagedContext::of(*context); paged != nullptr && paged->tables()) {
            paged->pools()[0]->commit_whole_pool();
        }
    }
}

// Stock keeps checkpoints for each slot even without a prompt cache, so then each slot gets room for a chat's, as
// far as memory allows.
int64_t SlotCache::snapshot_budget(int64_t snapshot_bytes, int64_t share_of_swap) const {
    if (setup_.options.snapshot_mib >= 0) {
        return int64_t{setup_.options.snapshot_mib} << 20;
    }
    const int64_t chat = snapshots_of_a_chat * snapshot_bytes;
    return std::max(chat,
                    swap_bytes_ > 0 ? share_of_swap : std::min(chat * setup_.slots, room_for_swap(setup_.contexts)));
}

// Returns the host memory that the snapshots leave. Each pool gets a share of it that holds as many blocks as the
// others' shares.
int64_t SlotCache::set_up_swap(int64_t snapshot_budget, const LlamaState * state) {
    const int64_t host_bytes =
        setup_.options.snapshot_mib >= 0 ? swap_bytes_ : std::max<int64_t>(0, swap_bytes_ - snapshot_budget);
    const size_t block_bytes = block_bytes_of(pools_);
    std::shared_ptr<StoreFolder> folder;
    const auto set_swap = [&](PrefixCache & index, const KvBlocks & content, const std::string & model_id) {
        ggml_paged_swap_params params = content.swap_params();
        const double share =
            pools_.empty() ? 0 : static_cast<double>(params.block_bytes) / static_cast<double>(block_bytes);
        params.host_bytes = static_cast<int64_t>(share * static_cast<double>(host_bytes));
        if (!setup_.options.store.empty()) {
            params.store_path = setup_.options.store.c_str();
            params.store_bytes = int64_t{setup_.options.store_mib} << 20;
            params.model_id = model_id.c_str();
        }
        Swap & swap = index.set_swap(params, folder);
        swap.always_use_host(); // Stock's prompt cache does not weigh a copy against recomputing either.
        folder = swap.store() != nullptr ? swap.store()->folder() : nullptr;
    };
    set_swap(*index_, pools_.empty() ? KvBlocks::none() : pools_[0]->content(), setup_.model_id);
    for (size_t i = 1; i < pools_.size(); ++i) {
        set_swap(pools_[i]->prefixes(), pools_[i]->content(), setup_.model_id + ", " + state->id_of(*pools_[i]));
    }
    return host_bytes;
}

std::optional<std::string> SlotCache::copy_out(int32_t slot) {
    std::optional<std::string> bytes;
    try_or_skip([&] { bytes = whole_sequence_.snapshot_of(slot); });
    bytes_out_ += bytes ? static_cast<int64_t>(bytes->size()) : 0;
    return bytes;
}

bool SlotCache::copy_in(int32_t slot, const std::string & bytes) {
    bytes_in_ += static_cast<int64_t>(bytes.size());
    return whole_sequence_.write(slot, 0, bytes);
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

void SlotCache::evict_until_free(int64_t blocks) {
    kv_->cache().evict_until_free(blocks);
    log_warnings();
}

std::optional<int64_t> SlotCache::on_demand_bytes() const {
    std::optional<int64_t> total;
    for (const llama_context * context : setup_.contexts) {
        const PagedContext * paged = PagedContext::of(*context);
        if (const std::optional<int64_t> bytes = paged != nullptr ? paged->on_demand_bytes() : std::nullopt) {
            total = total.value_or(0) + *bytes;
        }
    }
    return total;
}

void SlotCache::release_memory() {
    evict_until_free(kv_->cache().max_blocks());
    for (const llama_context * context : setup_.contexts) {
        PagedContext::of(*context)->release_free_memory();
    }
}

void SlotCache::save() {
    kv_->cache().save();
    log_warnings();
}

void SlotCache::log_warnings() const {
    while (const char * warning = kv_->cache().take_warning()) {
        LLAMA_LOG_WARN("ggml-paged: %s\n", warning);
    }
}

void SlotCache::add_stats(ServerStats & stats, const std::vector<int32_t> & running) const {
    const Coordinator & cache = kv_->cache();
    stats.blocks = cache.max_blocks();
    stats.block_size = cache.block_size();
    stats.on_demand_bytes = on_demand_bytes().value_or(0);
    stats.swapped_out_bytes = bytes_out_;
    stats.swapped_in_bytes = bytes_in_;
    const auto add_tiers = [&](const PrefixCache & index) {
        ggml_paged_cache_stats tiers{};
        index.add_to(tiers);
        stats.swap_bytes += tiers.host_bytes;
        stats.swapped_out_bytes += tiers.swapped_out_bytes;
        stats.swapped_in_bytes += tiers.swapped_in_bytes;
        return tiers;
    };
    const ggml_paged_cache_stats tiers = add_tiers(*index_);
    for (size_t i = 1; i < pools_.size(); ++i) {
        add_tiers(pools_[i]->prefixes());
    }
    stats.swap_budget_bytes = swap_budget_;
    stats.store_bytes = tiers.store_bytes;
    stats.store_budget_bytes = setup_.options.store.empty() ? 0 : int64_t{setup_.options.store_mib} << 20;
    stats.snapshots = tiers.snapshots;
    stats.snapshot_bytes = tiers.snapshot_bytes;
    stats.snapshot_budget_bytes = index_->snapshots() != nullptr ? index_->snapshots()->max_bytes() : 0;
    if (pools_.empty()) {
        for (const int32_t slot : running) {
            stats.used_blocks += cache.blocks_of(cache.length(slot));
        }
        stats.free_blocks = std::max<int64_t>(cache.available_blocks(), 0);
        return;
    }

    const Pool & pool = pools_[0]->pool();
    std::vector<ggml_paged_run> runs;
    constexpr int32_t nobody = -1;
    constexpr int32_t several = -2;
    std::vector<int32_t> holders(pool.blocks(), nobody); // [block]
    for (const int32_t slot : running) {
        runs.clear();
        pools_[0]->runs(slot, runs);
        for (const ggml_paged_run & run : runs) {
            const int32_t last = (run.slot + run.length - 1) / pool.block_size();
            for (int32_t block = run.slot / pool.block_size(); block <= last; ++block) {
                int32_t & holder = holders[block];
                if (holder == nobody) {
                    holder = slot;
                    ++stats.used_blocks;
                } else if (holder != slot && holder != several) {
                    holder = several;
                    ++stats.shared_blocks;
                }
            }
        }
    }
    stats.block_bytes = static_cast<int64_t>(block_bytes_of(pools_));
    stats.free_blocks = pool.free_blocks();
}

} // namespace ggml_paged
