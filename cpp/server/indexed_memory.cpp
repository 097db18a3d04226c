#include "cpp/server/indexed_memory.h"

#include "cpp/common/error.h"

#include <llama-impl.h>

#include <algorithm>

namespace ggml_paged {

IndexedMemory::IndexedMemory(Slots & slots, const ServerSetup & setup, CellTables & tables)
    : SlotMemory(slots, setup, tables.pool().blocks(), tables.pool().block_size()), tables_(tables) {
    ggml_paged_swap_params swap = tables.content().swap_params();
    swap.host_bytes = swap_bytes_;
    if (!setup.options.store.empty()) {
        swap.store_path = setup.options.store.c_str();
        swap.store_bytes = int64_t{setup.options.store_mib} << 20;
        swap.model_id = setup.model_id.c_str();
    }
    // Stock's prompt cache does not weigh a copy against recomputing either.
    tables.prefixes().set_swap(swap).always_use_host();
    tables.restore_in_position_order();
}

IndexedMemory::~IndexedMemory() {
    guard([&] { IndexedMemory::save(); });
}

void IndexedMemory::save() {
    tables_.prefixes().save();
    log_warnings();
}

Prefix IndexedMemory::held_prefix(int32_t slot) const {
    Prefix prefix = prefix_in(states_[slot].scope, states_[slot].origin == SlotState::Origin::restored);
    for (int32_t i = 0, held = slots_.status(slot).kv_tokens; i < held; ++i) {
        prefix.tokens.push_back(slots_.token(slot, i));
    }
    return prefix;
}

// llama-server assumes that restored KV was computed with the adapters of the slot's last request, and drops it for a
// request with other adapters.
void IndexedMemory::claim(int32_t slot, const Scope & scope) {
    const bool has_same_adapters = states_[slot].scope.adapters == scope.adapters;
    SlotMemory::claim(slot, scope);
    if (has_same_adapters) {
        publish_restored(slot);
    }
}

void IndexedMemory::publish_restored(int32_t slot) {
    if (states_[slot].origin == SlotState::Origin::restored && is_reusable(slot)) {
        const Prefix prefix = held_prefix(slot);
        tables_.prefixes().publish(slot, prefix, std::min(prefix.length(), tables_.length(slot)));
        has_published_restored_ = true;
    }
}

// An empty slot skips `release`, because llama.cpp searches all its cells even for a sequence that has none.
void IndexedMemory::release(int32_t slot) {
    if (tables_.length(slot) > 0) {
        tables_.release(slot);
    } else {
        tables_.prefixes().rewind(slot, 0);
    }
}

void IndexedMemory::sync(int32_t slot) {
    Request * request = states_[slot].request;
    if (request != nullptr && request->is_running()) {
        request->computed = tables_.length(slot);
        if (!is_shifted(slot)) {
            tables_.prefixes().publish(slot, request->prefix, std::min(request->computed, request->length()));
        }
    } else if (request == nullptr && states_[slot].swapped.empty()) {
        const int32_t held = slots_.status(slot).kv_tokens;
        if (held == 0 || held != tables_.length(slot)) {
            clear(slot);
        }
    }
}

// Shifted KV, and computed KV that was swapped out, is cleared: the index already has all of it that is worth reusing.
void IndexedMemory::on_start(int32_t slot) {
    const SlotState & state = states_[slot];
    Request & request = *state.request;
    if (request.is_running()) { // The request has just forked from its parent.
        set_origin(request, state.parent_origin);
        tables_.unshare_tail(slot);
        return;
    }
    const SlotState::Origin origin = better_origin(request);
    if (origin != state.origin || (origin == SlotState::Origin::computed && !state.swapped.empty())) {
        clear(slot);
    } else if (state.swapped.empty()) {
        keep_common_prefix(request);
    }
    set_origin(request, origin);
}

// Chooses between KV that was restored from a file and computed KV. Restored KV keeps the request out of the store, so
// it must save a whole block, and not just the first tokens of a chat template. One token is enough if the prompt
// continues at least a quarter of the restored slot.
SlotState::Origin IndexedMemory::better_origin(const Request & request) const {
    const int32_t slot = request.sequence;
    const SlotState & state = states_[slot];
    if (!state.scope.shares || !(has_published_restored_ || state.origin == SlotState::Origin::restored)) {
        return SlotState::Origin::computed;
    }
    const int32_t own = std::min(slots_.reusable_prefix(slot, slot), request.length() - 1);
    const auto reusable = [&](SlotState::Origin origin) {
        Request probe;
        probe.prefix = prefix_in(state.scope, origin == SlotState::Origin::restored);
        probe.prefix.tokens = request.prefix.tokens;
        return std::max(start_from_index(tables_, probe).tokens, state.origin == origin ? own : 0);
    };
    const int32_t gain = reusable(SlotState::Origin::restored) - reusable(SlotState::Origin::computed);
    const bool goes_on = state.origin == SlotState::Origin::restored && 4 * own >= slots_.status(slot).kv_tokens;
    return gain >= (goes_on ? 1 : block_size()) ? SlotState::Origin::restored : SlotState::Origin::computed;
}

void IndexedMemory::set_origin(Request & request, SlotState::Origin origin) {
    SlotState & state = states_[request.sequence];
    state.origin = origin;
    if (origin == SlotState::Origin::restored) {
        Prefix prefix = prefix_in(state.scope, true);
        prefix.tokens = std::move(request.prefix.tokens);
        request.prefix = std::move(prefix);
        has_published_restored_ = true;
    }
}

void IndexedMemory::keep_common_prefix(const Request & request) {
    const int32_t slot = request.sequence;
    const int32_t kept = std::min(slots_.reusable_prefix(slot, slot), request.length() - 1);
    if (kept > 0) {
        tables_.truncate(slot, kept);
    } else {
        release(slot);
    }
    slots_.set_kv_tokens(slot, kept);
}

void IndexedMemory::on_end(int32_t slot) {
    const SlotState & state = states_[slot];
    if (!state.scope.shares) {
        tables_.prefixes().purge(state.request->prefix, slot);
    }
    // If the client left while its request was preempted, nobody wants what the request had computed.
    if (!state.request->is_running() && state.request->cached_tokens >= 0) {
        clear(slot);
        discard(state.request->prefix, state.request->cached_tokens);
    }
}

void IndexedMemory::erase(int32_t slot) {
    const Prefix prefix = held_prefix(slot);
    SlotMemory::erase(slot);
    discard(prefix, 0);
}

// Drops the prefix from the index, except for the first `spared` tokens and those that another request has too.
void IndexedMemory::discard(const Prefix & prefix, int32_t spared) {
    for (const SlotState & other : states_) {
        if (other.request != nullptr && &other.request->prefix != &prefix) {
            spared = std::max(spared, prefix.common_length(other.request->prefix));
        }
    }
    tables_.prefixes().discard(prefix, spared / block_size());
}

void IndexedMemory::evict_until_free(int64_t blocks) {
    tables_.prefixes().evict_until_free(blocks);
    log_warnings();
}

void IndexedMemory::log_warnings() const {
    while (const char * warning = tables_.prefixes().take_warning()) {
        LLAMA_LOG_WARN("ggml-paged: %s\n", warning);
    }
}

void IndexedMemory::note_token_seconds(double seconds) {
    tables_.prefixes().swap()->note_token_seconds(seconds);
}

// A shifted sequence may have gaps in its blocks. If it is the only sequence, it never needs more than the available
// blocks, because the pool fills the gaps once no cached block is left.
int64_t IndexedMemory::blocks_for(const Request & request, int32_t tokens) const {
    const int32_t slot = request.sequence;
    const int64_t blocks = tables_.pool().blocks_to_append(tables_.tail(slot), tokens);
    const bool takes_any_cell = is_shifted(slot) && tables_.pool().used_cells() == tables_.length(slot);
    return takes_any_cell ? std::min(blocks, available_blocks()) : blocks;
}

Start IndexedMemory::find_start(const Request & request) const {
    const int32_t slot = request.sequence;
    if (!states_[slot].swapped.empty()) {
        Start start;
        start.blocks = blocks_of(std::max(request.length(), slots_.status(slot).kv_tokens));
        return start;
    }
    Start start = start_from_index(tables_, request);
    consider_fork(tables_, request, slot, tables_.length(slot), start);
    return start;
}

void IndexedMemory::start(Request & request, const Start & start) {
    const int32_t slot = request.sequence;
    const Slots::Phase phase = slots_.status(slot).phase;
    const SlotState::Origin origin = states_[slot].origin;
    if (!states_[slot].swapped.empty()) {
        swap_in(slot);
        if (phase == Slots::Phase::started) {
            publish_restored(slot);
            keep_common_prefix(request);
            tables_.unshare_tail(slot);
        }
    } else if (start.fork_of) {
        tables_.unshare_tail(slot);
    } else {
        release(slot);
        tables_.prefixes().attach(slot, request.prefix, start.tokens / block_size());
    }
    for (SlotState & child : states_) {
        if (child.task >= 0 && child.parent == states_[slot].task) {
            child.parent_origin = origin;
        }
    }
    request.computed = tables_.length(slot);
    if (phase != Slots::Phase::decode) {
        slots_.set_kv_tokens(slot, request.computed);
    }
    if (request.cached_tokens < 0) {
        request.cached_tokens = request.computed;
    }
}

void IndexedMemory::stop(Request & request) {
    const int32_t slot = request.sequence;
    if (is_shifted(slot)) {
        // A private request is purged now, because after a shift its tokens no longer match the keys of its published
        // blocks.
        if (!states_[slot].scope.shares) {
            tables_.prefixes().purge(request.prefix, slot);
        }
        swap_out(slot);
        return;
    }
    release(slot);
    if (slots_.status(slot).phase != Slots::Phase::decode) {
        slots_.clear(slot);
    }
}

void IndexedMemory::add_stats(ServerStats & stats) const {
    SlotMemory::add_stats(stats);
    std::vector<ggml_paged_run> runs;
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        if (states_[slot].request != nullptr && states_[slot].request->is_running()) {
            tables_.runs(slot, runs);
        }
    }
    std::vector<bool> is_used(blocks());
    for (const ggml_paged_run & run : runs) {
        for (int32_t block = run.slot / block_size(); block <= (run.slot + run.length - 1) / block_size(); ++block) {
            stats.used_blocks += is_used[block] ? 0 : 1;
            is_used[block] = true;
        }
    }
    stats.free_blocks = tables_.pool().free_blocks();

    ggml_paged_cache_stats swap{};
    tables_.prefixes().swap()->add_to(swap);
    stats.swap_bytes += swap.host_bytes;
    stats.store_bytes = swap.store_bytes;
    stats.swapped_out_bytes += swap.swapped_out_bytes;
    stats.swapped_in_bytes += swap.swapped_in_bytes;
}

} // namespace ggml_paged
