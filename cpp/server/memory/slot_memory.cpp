#include "cpp/server/memory/slot_memory.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/paged_context.h"
#include "cpp/llama/pool_size.h"

#include <llama.h>

#include <algorithm>
#include <utility>

namespace ggml_paged {
namespace {

// By default the swap space is as large as stock's prompt cache, whose place it takes, if memory allows.
int64_t swap_bytes_for(const Slots & slots, const ServerSetup & setup) {
    if (setup.options.swap_mib >= 0) {
        return int64_t{setup.options.swap_mib} << 20;
    }
    const int64_t cache_ram = setup.cache_ram_mib < 0 ? INT64_MAX : int64_t{setup.cache_ram_mib} << 20;
    // Snapshots that have a budget of their own are not taken out of the swap space.
    const int64_t snapshots = int64_t{std::max(setup.options.snapshot_mib, 0)} << 20;
    return std::clamp<int64_t>(room_for_swap(slots.contexts()) - snapshots, 0, cache_ram);
}

// Slots compete for cells only in a unified KV cache. In any other memory each slot has cells of its own.
int32_t blocks_in(const Slots & slots, int32_t block_size) {
    int64_t blocks = INT32_MAX;
    for (llama_context * context : slots.contexts()) {
        const bool is_unified = llama_get_memory(context) != nullptr &&
                                llama_n_ctx_seq(context) == llama_n_ctx(context) &&
                                !llama_model_is_recurrent(llama_get_model(context));
        const auto per_slot = ceil_div<int64_t>(llama_n_ctx_seq(context), block_size);
        blocks = std::min(blocks, per_slot * (is_unified ? 1 : slots.count()));
    }
    return static_cast<int32_t>(blocks);
}

CellTables * window_of(const llama_context & context) {
    const PagedContext * paged = PagedContext::of(context);
    CellTables * last = paged != nullptr && paged->has_pools() ? paged->pools().back().get() : nullptr;
    return last != nullptr && last->attention_window().slides() ? last : nullptr;
}

} // namespace

SlotMemory::SlotMemory(Slots & slots, const ServerSetup & setup, int32_t block_size)
    : slots_(slots), states_(slots.count()), swap_bytes_(swap_bytes_for(slots, setup)), saves_slots_(setup.saves_slots),
      window_(window_of(*slots.contexts()[0])), blocks_(blocks_in(slots, block_size)), block_size_(block_size),
      exact_(setup.exact) {}

int64_t SlotMemory::blocks_of(int32_t tokens) const {
    return std::min(ceil_div(tokens, block_size_), blocks_);
}

bool SlotMemory::may_reuse(int32_t slot, const Scope & scope) const {
    return scope.shares && is_reusable(slot) && states_[slot].scope == scope;
}

bool SlotMemory::is_reusable(int32_t slot) const {
    return !exact_ || states_[slot].origin == SlotState::Origin::computed;
}

// A rejected draft brings keys back into the window, so no token of its step may need their cells. That holds if the
// whole step fits beside a full window for each slot. A window's pool as large as the context never runs short.
int32_t SlotMemory::max_step_tokens() const {
    const auto decodes = [](const SlotState & state) {
        return state.request != nullptr && state.request->pending_tokens > 0;
    };
    if (window_ == nullptr || slots_.drafters() == nullptr ||
        window_->cells().size() >= llama_n_ctx(slots_.contexts()[0]) ||
        std::none_of(states_.begin(), states_.end(), decodes)) {
        return INT32_MAX;
    }
    return window_->pool().cells() - slots_.count() * (static_cast<int32_t>(window_->attention_window().size) - 1);
}

void SlotMemory::clear(int32_t slot) {
    SlotMemory::erase(slot);
    slots_.clear(slot);
}

void SlotMemory::erase(int32_t slot) {
    release(slot);
    drop_swapped(slot);
    states_[slot].origin = SlotState::Origin::computed;
    states_[slot].tokens_after_shifting = 0;
    states_[slot].is_from_file = false;
}

void SlotMemory::swap_out(int32_t slot) {
    SlotState & state = states_[slot];
    const auto save = [&] {
        for (llama_context * context : slots_.contexts()) {
            std::vector<uint8_t> & bytes = state.swapped.emplace_back(llama_state_seq_get_size(context, slot));
            swapped_bytes_ += static_cast<int64_t>(bytes.size());
            bytes_out_ += static_cast<int64_t>(bytes.size());
            state.lost |= llama_state_seq_get_data(context, bytes.data(), bytes.size(), slot) != bytes.size();
        }
    };
    if (slots_.status(slot).kv_tokens > 0 && !try_or_skip(save)) {
        state.lost = true;
    }
    release(slot);
}

void SlotMemory::swap_in(int32_t slot) {
    SlotState & state = states_[slot];
    if (state.swapped.empty()) {
        return;
    }
    evict_until_free(blocks_of(slots_.status(slot).kv_tokens));
    const std::vector<llama_context *> contexts = slots_.contexts();
    for (size_t i = 0; i < state.swapped.size() && !state.lost; ++i) {
        const std::vector<uint8_t> & bytes = state.swapped[i];
        state.lost = llama_state_seq_set_data(contexts[i], bytes.data(), bytes.size(), slot) != bytes.size();
        bytes_in_ += static_cast<int64_t>(bytes.size());
    }
    drop_swapped(slot);
}

void SlotMemory::drop_swapped(int32_t slot) {
    for (const std::vector<uint8_t> & bytes : states_[slot].swapped) {
        swapped_bytes_ -= static_cast<int64_t>(bytes.size());
    }
    states_[slot].swapped.clear();
}

template <typename Predicate>
std::optional<int32_t> SlotMemory::least_recently_used(const Predicate & qualifies) const {
    std::optional<int32_t> oldest;
    int64_t oldest_use = INT64_MAX;
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        const Slots::Status status = slots_.status(slot);
        if (status.kv_tokens > 0 && status.last_used < oldest_use && qualifies(states_[slot], status.phase)) {
            oldest = slot;
            oldest_use = status.last_used;
        }
    }
    return oldest;
}

// Idle slots are evicted before slots whose request is waiting to reuse what they hold.
bool SlotMemory::evict_kept_request() {
    const auto is_idle = [](const SlotState & state, Slots::Phase) { return state.task < 0 && state.swapped.empty(); };
    const auto is_waiting = [](const SlotState & state, Slots::Phase phase) {
        return phase == Slots::Phase::started && state.request && !state.request->is_running() && state.swapped.empty();
    };
    if (const std::optional<int32_t> slot = least_recently_used(is_idle)) {
        if (saves_slots_ && states_[*slot].scope.shares) {
            swap_out_idle(*slot);
        } else {
            evict_slot(*slot);
        }
        return true;
    }
    if (const std::optional<int32_t> slot = least_recently_used(is_waiting)) {
        if (states_[*slot].origin == SlotState::Origin::restored) {
            swap_out(*slot);
        } else {
            evict_slot(*slot);
        }
        return true;
    }
    return false;
}

// The KV is kept so that a client can still save the slot. If the swap space overflows, the least recently used slots
// are cleared.
void SlotMemory::swap_out_idle(int32_t slot) {
    swap_out(slot);
    const auto is_swapped = [](const SlotState & state, Slots::Phase) {
        return state.task < 0 && !state.swapped.empty();
    };
    std::optional<int32_t> oldest;
    while (swapped_bytes_ > swap_bytes_ && (oldest = least_recently_used(is_swapped))) {
        clear(*oldest);
    }
    if (states_[slot].lost) {
        clear(slot);
    }
}

void SlotMemory::add_stats(ServerStats & stats) const {
    stats.blocks = blocks_;
    stats.block_size = block_size_;
    stats.swap_bytes = swapped_bytes_;
    stats.swapped_out_bytes = bytes_out_;
    stats.swapped_in_bytes = bytes_in_;
}

} // namespace ggml_paged
