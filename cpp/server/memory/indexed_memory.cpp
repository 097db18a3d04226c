#include "cpp/server/memory/indexed_memory.h"

#include "cpp/common/error.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/scheduler/snapshot_points.h"
#include "cpp/server/memory/own_prefix.h"

#include <llama.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

namespace ggml_paged {
namespace {

using Origin = SlotState::Origin;
using Phase = Slots::Phase;

} // namespace

// A slot's file carries the server's checkpoints and not our snapshots, so they are still taken if slots can be saved.
IndexedMemory::IndexedMemory(Slots & slots, const ServerSetup & setup, int32_t block_size)
    : SlotMemory(slots, setup, block_size), slot_cache_(slots, setup, block_size, swap_bytes_),
      cache_(slot_cache_.coordinator()), refills_(slots.count()) {
    slots.take_over_reuse(setup.saves_slots);
    for (auto & [slot, published] : std::exchange(slots.persistent_prefixes(), {})) {
        if (slot < slots.count()) {
            std::tie(states_[slot].scope, states_[slot].published) = std::move(published);
        }
    }
}

// The server may only be going to sleep. A slot that is erased after that must still take its prefix out of the store.
IndexedMemory::~IndexedMemory() {
    guard([&] {
        for (size_t slot = 0; slot < states_.size(); ++slot) {
            slots_.persistent_prefixes()[static_cast<int32_t>(slot)] = {states_[slot].scope,
                                                                        std::move(states_[slot].published)};
        }
        IndexedMemory::save();
    });
}

void IndexedMemory::save() {
    cache_.save();
    slot_cache_.log_warnings();
}

Prefix IndexedMemory::held_prefix(int32_t slot) const {
    return in_scope(slots_.held(slot), states_[slot].scope, states_[slot].origin == Origin::restored);
}

// KV that has come from a file enters the index only now, so that its owner still finds it if another takes the slot.
void IndexedMemory::before_launch(int32_t slot) {
    if (states_[slot].is_from_file && states_[slot].scope.shares) {
        publish_restored(slot);
    }
}

void IndexedMemory::publish_restored(int32_t slot) {
    if (states_[slot].origin == Origin::restored && is_reusable(slot)) {
        const Prefix prefix = held_prefix(slot);
        cache_.publish(slot, prefix, std::min(prefix.length(), cache_.length(slot)));
        if (cache_.has_state()) {
            cache_.take_snapshot(slot, prefix);
        }
        has_published_restored_ = true;
    }
}

void IndexedMemory::sync(int32_t slot) {
    SlotState & state = states_[slot];
    const Slots::Status status = slots_.status(slot);
    if (status.phase != Phase::started) {
        state.tokens_after_shifting = 0;
    }
    if (state.request != nullptr && state.request->is_running() && state.tokens_after_shifting == 0) {
        Request & request = *state.request;
        request.computed = cache_.length(slot);
        if (!is_altered(slot)) {
            cache_.publish(slot, request.prefix, std::min(request.computed, request.length()));
        }
        if (!is_altered(slot) && request.computed == request.next_snapshot) {
            request.next_snapshot = 0;
            cache_.take_snapshot(slot, request.prefix);
        }
    } else if (state.request == nullptr && state.swapped.empty() && status.phase <= Phase::started &&
               (status.kv_tokens == 0 || status.kv_tokens != cache_.length(slot))) {
        clear(slot);
    }
}

// Computed KV that was swapped out is cleared: the index already has all of it that is worth reusing.
void IndexedMemory::on_start(int32_t slot) {
    const SlotState & state = states_[slot];
    Request & request = *state.request;
    refills_[slot] = {};
    if (request.is_running()) { // The request has just forked from its parent.
        set_origin(request, state.parent_origin);
        slot_cache_.unshare_tail(slot);
        return;
    }
    if (try_keep_for_shifting(request)) {
        return;
    }
    const int32_t held = slots_.status(slot).kv_tokens;
    const int32_t own = state.swapped.empty() ? keep_common_tokens(request) : common_tokens(request);
    const Origin origin = better_origin(request, own, held);
    if (origin != state.origin || (origin == Origin::computed && !state.swapped.empty())) {
        clear(slot);
    }
    set_origin(request, origin);
}

// Returns how many of the tokens that the request's slot holds are the start of its prompt, and may be reused.
int32_t IndexedMemory::common_tokens(const Request & request) const {
    const int32_t slot = request.sequence;
    return request.prefix.whole_inputs_within(
        std::min({slots_.reusable_prefix(slot), states_[slot].max_reuse, request.length() - 1}));
}

// A checkpoint gives a slot a window of its own. So one is loaded only for KV that has just come from a file, whose
// blocks no other slot shares yet. All other KV has snapshots.
int32_t IndexedMemory::keep_common_tokens(const Request & request) {
    const bool is_from_file = std::exchange(states_[request.sequence].is_from_file, false);
    return cut_back(cache_, slots_, request.sequence, common_tokens(request), is_from_file);
}

int32_t IndexedMemory::indexed_tokens(const Request & request, Origin origin) const {
    const SlotState & state = states_[request.sequence];
    const Prefix prefix = in_scope(request.prefix, state.scope, origin == Origin::restored);
    return cache_.find(prefix, std::min(state.max_reuse, request.length() - 1)).tokens;
}

// Leaves the slot's KV whole if --cache-reuse would then reuse more than the index can. That needs every layer to have
// all of the slot's tokens.
bool IndexedMemory::try_keep_for_shifting(const Request & request) {
    const int32_t slot = request.sequence;
    SlotState & state = states_[slot];
    if (state.min_shifted_run <= 0 || !state.scope.shares || !state.swapped.empty() || cache_.length(slot) < 2 ||
        !cache_.can_resume(slot, 1) || !llama_memory_can_shift(llama_get_memory(slots_.contexts()[0]))) {
        return false;
    }
    const int32_t common = slots_.reusable_prefix(slot);
    const int32_t reused = std::min(tokens_after_shifting(slots_, slot, request.prefix, common, state.min_shifted_run),
                                    request.length() - 1);
    if (reused <= std::max(common, indexed_tokens(request, Origin::computed))) {
        return false;
    }
    state.origin = Origin::altered;
    state.tokens_after_shifting = reused;
    return true;
}

// Chooses between computed KV and KV of another origin, given that the request can reuse `own` of the `held` tokens in
// its slot. Altered KV keeps the request out of the index, and restored KV keeps it out of the store. So either must
// save a whole block, and not just the first tokens of a chat template. One token is enough if the prompt continues at
// least a quarter of a restored slot.
Origin IndexedMemory::better_origin(const Request & request, int32_t own, int32_t held) const {
    const SlotState & state = states_[request.sequence];
    if (!state.scope.shares || (state.origin == Origin::computed && !has_published_restored_)) {
        return Origin::computed;
    }
    const auto reusable = [&](Origin origin) {
        return std::max(indexed_tokens(request, origin), state.origin == origin ? own : 0);
    };
    const int32_t computed = reusable(Origin::computed);
    const int32_t restored = reusable(Origin::restored);
    if (state.origin == Origin::altered && own - std::max(computed, restored) >= block_size()) {
        return Origin::altered;
    }
    const bool goes_on = state.origin == Origin::restored && 4 * own >= held;
    return restored - computed >= (goes_on ? 1 : block_size()) ? Origin::restored : Origin::computed;
}

void IndexedMemory::set_origin(Request & request, Origin origin) {
    SlotState & state = states_[request.sequence];
    state.origin = origin;
    if (origin == Origin::restored) {
        request.prefix = in_scope(std::move(request.prefix), state.scope, true);
        has_published_restored_ = true;
    }
}

// While the request waited, other sequences may have taken the cells of keys that --cache-reuse would bring back into
// the sliding window. The prompt is then computed from its start, which needs no more blocks in this step.
void IndexedMemory::on_prompt(int32_t slot) {
    if (states_[slot].tokens_after_shifting > 0 && !cache_.can_resume(slot, 1)) {
        clear(slot);
        states_[slot].request->computed = states_[slot].request->cached_tokens = 0;
    }
}

void IndexedMemory::on_end(int32_t slot) {
    const SlotState & state = states_[slot];
    const Request & request = *state.request;
    remember_prefix(slot);
    refills_[slot] = {};
    if (!state.scope.shares) {
        cache_.purge(request.prefix, slot);
    } else if (request.is_running() && !is_altered(slot) && cache_.has_state()) {
        cache_.take_snapshot(slot, request.prefix);
    }
    // If the client left while its request was preempted, nobody wants what the request had computed.
    if ((!request.is_running() || !state.swapped.empty()) && request.cached_tokens >= 0) {
        clear(slot);
        cache_.discard(request.prefix, std::max(request.cached_tokens, tokens_in_use(request.prefix)));
    }
}

// The slot may lose its tokens, or have them shifted, before it is erased.
void IndexedMemory::remember_prefix(int32_t slot) {
    if (saves_slots_ && !is_altered(slot)) {
        states_[slot].published = states_[slot].request->prefix;
    }
}

// The same tokens may be in the index twice: as computed KV, and as KV from a file.
void IndexedMemory::erase(int32_t slot) {
    const std::array<Prefix, 2> erased = {slots_.held(slot), std::exchange(states_[slot].published, {})};
    SlotMemory::erase(slot);
    for (const Prefix & tokens : erased) {
        for (const bool is_restored : {false, true}) {
            const Prefix prefix = in_scope(tokens, states_[slot].scope, is_restored);
            cache_.erase(prefix, tokens_in_use(prefix));
        }
    }
}

// Returns how many of the prefix's first tokens another request has too.
int32_t IndexedMemory::tokens_in_use(const Prefix & prefix) const {
    int32_t tokens = 0;
    for (const SlotState & other : states_) {
        if (other.request != nullptr && &other.request->prefix != &prefix) {
            tokens = std::max(tokens, prefix.common_length(other.request->prefix));
        }
    }
    return tokens;
}

// A context shift moves cells for every sequence that shares them. Swapping the slot out and in again gives it cells of
// its own, in blocks that the planner has counted. If the shift needs keys that the sliding window has lost, the
// request runs once more in between, and recomputes them while its own KV is swapped out.
bool IndexedMemory::prepare_shift(int32_t slot) {
    SlotState & state = states_[slot];
    WindowRefill & refill = refills_[slot];
    if (!state.swapped.empty()) {
        refill.save(*window_, slot, state.request->computed);
        return refill.points_to_save().empty();
    }
    remember_prefix(slot);
    const bool was_altered = std::exchange(state.origin, Origin::altered) == Origin::altered;
    if (window_ != nullptr && !refill.is_planned()) {
        refill.plan(*window_, slot, slots_.status(slot).kv_tokens, slots_.context_shift(slot), was_altered);
    }
    return !was_altered || !state.owns_cells || !refill.points_to_save().empty();
}

void IndexedMemory::on_shift(int32_t slot) {
    if (window_ != nullptr) {
        refills_[slot].restore(*window_, slot, slots_.status(slot).kv_tokens);
        if (!window_->has_whole_window(slot)) {
            fail(GGML_PAGED_INTERNAL, "after the context shift, the sliding window lacks keys");
        }
    }
}

void IndexedMemory::evict_until_free(int64_t blocks) {
    cache_.evict_until_free(blocks);
    slot_cache_.log_warnings();
}

// True if another slot has cells of this slot that --cache-reuse may shift, or if its request may take them first.
bool IndexedMemory::shifts_shared_cells(int32_t slot) const {
    const int32_t common = slots_.reusable_prefix(slot);
    for (const CellTables * tables : slot_cache_.pools()) {
        for (const uint32_t cell : tables->cells_of(slot, common, std::max(tables->length(slot) - common, 0))) {
            if (tables->pool().references(static_cast<int32_t>(cell)) > 1) {
                return true;
            }
        }
    }
    const Prefix held = held_prefix(slot);
    return std::any_of(states_.begin(), states_.end(), [&](const SlotState & other) {
        return other.request != nullptr && held.common_length(other.request->prefix) > common;
    });
}

// A shift first copies the cells that are shared, so it may need a block for every block of the prompt.
int64_t IndexedMemory::blocks_to_shift(const Request & request) const {
    const int32_t slot = request.sequence;
    return blocks_of(request.length() - (shifts_shared_cells(slot) ? 0 : states_[slot].tokens_after_shifting)) + 1;
}

// A shifted sequence may have gaps in its blocks. If it is the only sequence and has no published block, it never needs
// more than the available blocks, because the pool fills the gaps once no cached block is left.
int64_t IndexedMemory::blocks_for(const Request & request, int32_t tokens) const {
    const int32_t slot = request.sequence;
    const int64_t blocks =
        states_[slot].tokens_after_shifting > 0 ? blocks_to_shift(request) : cache_.blocks_to_append(slot, tokens);
    const Pool * pool = slot_cache_.pools().empty() ? nullptr : &slot_cache_.pools()[0]->pool();
    const bool takes_any_cell = is_altered(slot) && pool != nullptr && pool->used_cells() == cache_.length(slot) &&
                                pool->pinned_blocks() == pool->cached_blocks() &&
                                pool->usable_blocks() == pool->blocks();
    return takes_any_cell ? std::min(blocks, available_blocks()) : blocks;
}

// An answer that was preempted resumes no later than where it was, because its last tokens may be unconfirmed drafts.
Start IndexedMemory::find_start(const Request & request) const {
    const int32_t slot = request.sequence;
    const SlotState & state = states_[slot];
    const Slots::Status status = slots_.status(slot);
    Start start;
    if (!state.swapped.empty()) {
        start.blocks = blocks_of(std::max(request.length(), status.kv_tokens));
        start.restores = true;
    } else if (state.tokens_after_shifting > 0) {
        start.blocks = blocks_for(request, 0);
    } else {
        start = start_from_index(cache_, request, status.phase == Phase::decode ? status.kv_tokens : state.max_reuse);
        if (const int32_t own = cache_.length(slot); own >= std::max(start.tokens, 1) && cache_.can_resume(slot, own)) {
            start.tokens = 0; // The slot's own KV needs no copy, so it wins a tie.
            cache_.consider_fork(request.prefix, slot, own, start);
        }
    }
    return start;
}

void IndexedMemory::start(Request & request, const Start & start) {
    const int32_t slot = request.sequence;
    SlotState & state = states_[slot];
    if (state.tokens_after_shifting > 0) {
        request.computed = state.tokens_after_shifting;
    } else if (std::vector<int32_t> points = refills_[slot].points_to_save(); !points.empty()) {
        request.snapshot_points = std::move(points); // The request recomputes them from its first token.
    } else {
        take_up_kv(request, start);
        if (is_altered(slot)) { // Altered KV is never published.
            request.snapshot_points.clear();
            request.snapshots_branches = false;
        }
    }
    if (state.max_reuse < INT32_MAX) { // The request has invoked an activated LoRA.
        state.origin = Origin::altered;
    }
    for (SlotState & child : states_) {
        if (child.task >= 0 && child.parent == state.task) {
            child.parent_origin = state.origin;
        }
    }
    if (request.cached_tokens < 0) {
        request.cached_tokens = request.computed;
    }
    if (state.scope.shares && !is_altered(slot)) {
        choose_snapshot_points(cache_, start, request);
    }
}

// Gives the slot the memory that find_start found, and tells the server how much of the prompt that is.
void IndexedMemory::take_up_kv(Request & request, const Start & start) {
    const int32_t slot = request.sequence;
    SlotState & state = states_[slot];
    const Phase phase = slots_.status(slot).phase;
    state.owns_cells = !state.swapped.empty() && phase == Phase::decode;
    if (!state.swapped.empty()) {
        swap_in(slot);
        if (phase == Phase::started && !state.lost) {
            publish_restored(slot);
            keep_common_tokens(request);
            slot_cache_.unshare_tail(slot);
        }
    } else if (start.fork_of == slot) {
        slot_cache_.unshare_tail(slot);
    } else {
        release(slot);
        if (is_altered(slot)) {
            clear(slot);
        }
        cache_.resume(slot, request.prefix, start);
    }
    request.computed = cache_.length(slot);
    if (phase != Phase::decode) {
        slots_.set_kv_tokens(slot, request.computed);
    }
}

// KV that cannot be computed again is copied to host memory. The server computes an image only as part of a prompt.
void IndexedMemory::stop(Request & request) {
    const int32_t slot = request.sequence;
    SlotState & state = states_[slot];
    const bool decodes = slots_.status(slot).phase == Phase::decode;
    state.tokens_after_shifting = 0;
    if (!state.swapped.empty()) { // The request was recomputing keys for a context shift.
        release(slot);
        return;
    }
    if (is_altered(slot) || (decodes && !request.prefix.inputs.empty())) {
        // A private request is purged now, because after a shift its tokens no longer match the keys of its published
        // blocks.
        if (!state.scope.shares) {
            cache_.purge(request.prefix, slot);
        }
        swap_out(slot);
        return;
    }
    if (cache_.has_state()) {
        cache_.take_snapshot(slot, request.prefix);
    }
    release(slot);
    if (!decodes) {
        slots_.clear(slot);
    }
}

void IndexedMemory::add_stats(ServerStats & stats) const {
    SlotMemory::add_stats(stats);
    std::vector<int32_t> running;
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        if (states_[slot].request != nullptr && states_[slot].request->is_running()) {
            running.push_back(slot);
        }
    }
    slot_cache_.add_stats(stats, running);
}

} // namespace ggml_paged
