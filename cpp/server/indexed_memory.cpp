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
    tables.prefixes().set_swap(swap).always_use_host(); // Stock's prompt cache does not weigh the copy's cost either.
    tables.restore_in_position_order();
}

IndexedMemory::~IndexedMemory() {
    guard([&] { IndexedMemory::save(); });
}

void IndexedMemory::save() {
    tables_.prefixes().save();
    log_warnings();
}

Prefix IndexedMemory::held_text(int32_t slot) const {
    Prefix text = prefix_in(seats_[slot].scope, seats_[slot].origin == Seat::Origin::restored);
    for (int32_t i = 0, held = slots_.status(slot).held; i < held; ++i) {
        text.tokens.push_back(slots_.token(slot, i));
    }
    return text;
}

// The server takes a file's KV to have the adapters of the slot's last request, and drops it for any others.
void IndexedMemory::adopt(int32_t slot, const Scope & scope) {
    const bool has_same_adapters = seats_[slot].scope.adapters == scope.adapters;
    SlotMemory::adopt(slot, scope);
    if (has_same_adapters) {
        publish_restored(slot);
    }
}

void IndexedMemory::publish_restored(int32_t slot) {
    if (seats_[slot].origin == Seat::Origin::restored && may_outlive_its_request(slot)) {
        const Prefix text = held_text(slot);
        tables_.prefixes().publish(slot, text, std::min(text.length(), tables_.length(slot)));
        has_published_restored_ = true;
    }
}

// llama.cpp would search all its cells, even for a sequence that has none.
void IndexedMemory::release(int32_t slot) {
    tables_.length(slot) > 0 ? tables_.release(slot) : tables_.prefixes().rewind(slot, 0);
}

void IndexedMemory::account(int32_t slot) {
    Request * request = seats_[slot].request;
    if (request != nullptr && request->is_running()) {
        request->computed = tables_.length(slot);
        if (!is_moved(slot)) {
            tables_.prefixes().publish(slot, request->text, std::min(request->computed, request->length()));
        }
    } else if (request == nullptr && seats_[slot].parked.empty()) {
        const int32_t held = slots_.status(slot).held;
        if (held == 0 || held != tables_.length(slot)) {
            clear(slot);
        }
    }
}

// The index has what is worth having of moved KV, and of parked KV that was computed.
void IndexedMemory::on_seated(int32_t slot) {
    const Seat & seat = seats_[slot];
    Request & request = *seat.request;
    if (request.is_running()) { // It has just been forked.
        set_origin(request, seat.parents_origin);
        tables_.own_tail(slot);
        return;
    }
    const Seat::Origin origin = better_origin(request);
    if (origin != seat.origin || (origin == Seat::Origin::computed && !seat.parked.empty())) {
        clear(slot);
    } else if (seat.parked.empty()) {
        keep_common_prefix(request);
    }
    set_origin(request, origin);
}

// Restored KV must spare a block, or be this very conversation's: a chat template's first tokens are no reason to keep
// a whole chat out of the store.
Seat::Origin IndexedMemory::better_origin(const Request & request) const {
    const int32_t slot = request.sequence;
    const Seat & seat = seats_[slot];
    if (!seat.scope.shares || !(has_published_restored_ || seat.origin == Seat::Origin::restored)) {
        return Seat::Origin::computed;
    }
    const int32_t own = std::min(slots_.common_length(slot, slot), request.length() - 1);
    const auto reusable = [&](Seat::Origin origin) {
        Request probe;
        probe.text = prefix_in(seat.scope, origin == Seat::Origin::restored);
        probe.text.tokens = request.text.tokens;
        return std::max(start_from_index(tables_, probe).tokens, seat.origin == origin ? own : 0);
    };
    const int32_t gain = reusable(Seat::Origin::restored) - reusable(Seat::Origin::computed);
    const bool goes_on = seat.origin == Seat::Origin::restored && 4 * own >= slots_.status(slot).held;
    return gain >= (goes_on ? 1 : block_size()) ? Seat::Origin::restored : Seat::Origin::computed;
}

void IndexedMemory::set_origin(Request & request, Seat::Origin origin) {
    Seat & seat = seats_[request.sequence];
    seat.origin = origin;
    if (origin == Seat::Origin::restored) {
        Prefix text = prefix_in(seat.scope, true);
        text.tokens = std::move(request.text.tokens);
        request.text = std::move(text);
        has_published_restored_ = true;
    }
}

void IndexedMemory::keep_common_prefix(const Request & request) {
    const int32_t slot = request.sequence;
    const int32_t kept = std::min(slots_.common_length(slot, slot), request.length() - 1);
    if (kept > 0) {
        tables_.truncate(slot, kept);
    } else {
        release(slot);
    }
    slots_.set_held(slot, kept);
}

void IndexedMemory::on_end(int32_t slot) {
    const Seat & seat = seats_[slot];
    if (!seat.scope.shares) {
        tables_.prefixes().purge(seat.request->text, slot);
    }
    // The client left while it was paused.
    if (!seat.request->is_running() && seat.request->cached_tokens >= 0) {
        clear(slot);
        discard(seat.request->text, seat.request->cached_tokens);
    }
}

void IndexedMemory::erase(int32_t slot) {
    const Prefix text = held_text(slot);
    SlotMemory::erase(slot);
    discard(text, 0);
}

// But for the first tokens, and those that another request has too.
void IndexedMemory::discard(const Prefix & text, int32_t spared) {
    for (const Seat & other : seats_) {
        if (other.request != nullptr && &other.request->text != &text) {
            spared = std::max(spared, text.common_length(other.request->text));
        }
    }
    tables_.prefixes().discard(text, spared / block_size());
}

void IndexedMemory::make_room(int64_t blocks) {
    tables_.prefixes().make_room(blocks);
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

// KV that was shifted may have gaps in its blocks. Alone in the pool, it gets all that is available: with
// no cached block left, any free cell will do.
int64_t IndexedMemory::blocks_for(const Request & request, int32_t tokens) const {
    const int32_t slot = request.sequence;
    const int64_t blocks = tables_.pool().blocks_to_append(tables_.tail(slot), tokens);
    const bool takes_any_cell = is_moved(slot) && tables_.pool().used_cells() == tables_.length(slot);
    return takes_any_cell ? std::min(blocks, available_blocks()) : blocks;
}

Start IndexedMemory::find_start(const Request & request) const {
    const int32_t slot = request.sequence;
    if (!seats_[slot].parked.empty()) {
        Start start;
        start.blocks = blocks_of(std::max(request.length(), slots_.status(slot).held));
        return start;
    }
    Start start = start_from_index(tables_, request);
    consider_fork(tables_, request, slot, tables_.length(slot), start);
    return start;
}

void IndexedMemory::start(Request & request, const Start & start) {
    const int32_t slot = request.sequence;
    const Slots::Phase phase = slots_.status(slot).phase;
    const Seat::Origin origin = seats_[slot].origin;
    if (!seats_[slot].parked.empty()) {
        unpark(slot);
        if (phase == Slots::Phase::seated) {
            publish_restored(slot);
            keep_common_prefix(request);
            tables_.own_tail(slot);
        }
    } else if (start.fork_of) {
        tables_.own_tail(slot);
    } else {
        release(slot);
        tables_.prefixes().attach(slot, request.text, start.tokens / block_size());
    }
    for (Seat & child : seats_) {
        if (child.task >= 0 && child.parent == seats_[slot].task) {
            child.parents_origin = origin;
        }
    }
    request.computed = tables_.length(slot);
    if (phase != Slots::Phase::generating) {
        slots_.set_held(slot, request.computed);
    }
    if (request.cached_tokens < 0) {
        request.cached_tokens = request.computed;
    }
}

void IndexedMemory::stop(Request & request) {
    const int32_t slot = request.sequence;
    if (is_moved(slot)) {
        if (!seats_[slot].scope.shares) { // After a shift its text no longer names what it has published.
            tables_.prefixes().purge(request.text, slot);
        }
        park(slot);
        return;
    }
    release(slot);
    if (slots_.status(slot).phase != Slots::Phase::generating) {
        slots_.clear(slot);
    }
}

void IndexedMemory::describe(ServerStats & stats) const {
    SlotMemory::describe(stats);
    std::vector<ggml_paged_run> runs;
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        if (seats_[slot].request != nullptr && seats_[slot].request->is_running()) {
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
