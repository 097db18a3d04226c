#include "cpp/server/slot_kv.h"

#include "cpp/common/error.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/server/memory/own_prefix.h"

#include <llama.h>

#include <algorithm>
#include <array>
#include <utility>

namespace ggml_paged {

SlotKv::SlotKv(int32_t slot, Slots & slots, SlotCache & cache, const Planner & planner)
    : slot_(slot), slots_(slots), shared_(cache), planner_(planner), owner_((*cache.setup().owners)[slot]) {}

// Returns `computed`, `restored` or `shifted`, wherever the KV is now.
SlotKv::State SlotKv::origin() const {
    const State state = state_ == State::swapped ? state_before_swap_ : state_;
    return state == State::restored || state == State::shifted ? state : State::computed;
}

// Exact mode reuses only computed KV, because recomputing any other might give other bits.
bool SlotKv::is_reusable() const {
    return !shared_.setup().exact || origin() == State::computed;
}

bool SlotKv::is_publishable() const {
    return follows_from_tokens() && owner_.scope.shares && is_reusable();
}

bool SlotKv::may_reuse(const Scope & scope) const {
    return scope.shares && is_reusable() && owner_.scope == scope;
}

// A private request gets a part of the index to itself, and restored KV is kept apart from computed KV. Neither of
// those reaches the store.
Prefix SlotKv::in_scope(Prefix prefix, State origin) const {
    const Scope & scope = owner_.scope;
    const std::string name = scope.adapters + (scope.salt.empty() ? "" : "/" + scope.salt);
    prefix.scope = !scope.shares ? private_scope() : origin == State::restored ? "restored " + name : name;
    prefix.storable = scope.shares && origin != State::restored;
    return prefix;
}

int32_t SlotKv::common_tokens(const Prefix & prompt) const {
    Prefix held = slots_.held(slot_);
    held.scope = prompt.scope;
    return held.common_length(prompt);
}

int32_t SlotKv::reusable_tokens(const Request & request) const {
    return request.prefix.whole_inputs_within(std::min(common_tokens(request.prefix), request.reusable()));
}

int32_t SlotKv::indexed_tokens(const Request & request, State origin) const {
    return cache().find(in_scope(request.prefix, origin), request.reusable()).tokens;
}

int32_t SlotKv::indexed_tokens(const Prefix & prompt) const {
    return cache().find(in_scope(prompt, State::computed), prompt.length()).tokens;
}

bool SlotKv::can_shift(const Prefix & prompt) const {
    return cache().length(slot_) >= 2 && cache().can_resume(slot_, prompt, 1) &&
           llama_memory_can_shift(llama_get_memory(shared_.setup().contexts[0]));
}

// Returns how many of the prefix's first tokens the request of another slot has too.
int32_t SlotKv::tokens_in_use(const Prefix & prefix) const {
    int32_t tokens = 0;
    for (const Planner::Queue * queue : {&planner_.running(), &planner_.waiting()}) {
        for (const auto & [rank, other] : *queue) {
            tokens = std::max(tokens, other.sequence != slot_ ? prefix.common_length(other.prefix) : 0);
        }
    }
    return tokens;
}

// Returns how many of the slot's tokens have their KV in the model's memory. Without a pool, llama.cpp tells only the
// last position. Under M-RoPE an image has fewer positions than tokens, and that last position says nothing of its end.
int32_t SlotKv::measure(const Slots::Status & status) const {
    if (!shared_.pools().empty()) {
        return cache().length(slot_);
    }
    if (status.phase == Slots::Phase::idle && status.kv_tokens == 0) {
        return 0;
    }
    const int32_t next = llama_memory_seq_pos_max(llama_get_memory(shared_.setup().contexts[0]), slot_) + 1;
    const bool ends_with_image = status.kv_tokens > 0 && slots_.token(slot_, status.kv_tokens - 1) == LLAMA_TOKEN_NULL;
    return next == status.next_position || (next > 0 && ends_with_image) ? status.kv_tokens : next;
}

// 1. A task takes the slot.

// KV from a file is published before a task takes the slot, so that its owner finds it even if that task evicts it.
void SlotKv::before_launch(const Scope & scope) {
    if (is_from_file_) {
        publish_restored();
    }
    if (!may_reuse(scope)) {
        evict();
    }
}

void SlotKv::publish_restored() {
    if (state_ == State::restored && is_publishable()) {
        const Prefix prefix = held_prefix();
        cache().publish(slot_, prefix, std::min(prefix.length(), cache().length(slot_)));
        if (cache().has_state()) {
            cache().take_snapshot(slot_, prefix);
        }
    }
}

void SlotKv::on_launch(const Scope & scope) {
    const Slots::Status status = slots_.status(slot_);
    if (status.kv_tokens == 0 || status.phase > Slots::Phase::started) {
        clear(); // The server has dropped the old tokens as it launched the task.
    } else if (status.phase == Slots::Phase::awaits_parent || !may_reuse(scope)) {
        evict();
    }
    owner_ = {scope, {}};
}

// 2. The task becomes a request.

// Computed KV that was swapped out is dropped: the index already has all of it that is worth reusing.
Prefix SlotKv::on_request(const Request & request, const SlotTask & task) {
    counts_as_shifted_ = task.activates_adapter || !shared_.kv().shares();
    reuse_ = {};
    shift_ = {task.kept_tokens, task.dropped_tokens};
    if (!task.reuses_kv && slots_.status(slot_).phase == Slots::Phase::started) {
        clear(); // The server will not use even the prefix that a decision's question has copied from the first.
    }
    const Slots::Status status = slots_.status(slot_);
    cache().set_length(slot_, measure(status));
    if (status.phase != Slots::Phase::decode && !try_keep_for_shifting(request, task.min_shifted_run)) {
        const bool is_swapped = state_ == State::swapped;
        const int32_t own = is_swapped ? reusable_tokens(request) : keep_common_tokens(request);
        const State better = better_origin(request, own, status.kv_tokens);
        if (better != origin() || (better == State::computed && is_swapped)) {
            evict();
        }
        state_ = state_ == State::swapped ? state_ : better;
    }
    return in_scope(request.prefix, origin());
}

// Leaves the KV whole if --cache-reuse would then reuse more than the index can. A pool copies shared cells before it
// shifts them, but any other cache would shift them for all.
bool SlotKv::try_keep_for_shifting(const Request & request, int32_t min_run) {
    if (min_run <= 0 || !owner_.scope.shares || !can_shift(request.prefix)) {
        return false;
    }
    const int32_t common = common_tokens(request.prefix);
    const int32_t reused =
        std::min(tokens_after_shifting(slots_.held(slot_).tokens, request.prefix, common, min_run), request.reusable());
    if (reused <= std::max(common, indexed_tokens(request, State::computed)) ||
        (cache().keeps_whole_sequences() && shifts_shared_cells(request))) {
        return false;
    }
    snapshot_if_mostly_lost(common);
    state_ = State::shifted;
    tokens_after_shifting_ = reused;
    return true;
}

void SlotKv::snapshot_if_mostly_lost(int32_t kept_tokens) {
    if (SequenceSnapshots::is_mostly_lost(kept_tokens, cache().length(slot_))) {
        take_sequence_snapshot();
    }
}

// True if --cache-reuse may shift cells that another slot has too, or that another slot's request may soon reuse.
bool SlotKv::shifts_shared_cells(const Request & request) const {
    const int32_t common = common_tokens(request.prefix);
    for (const CellTables * tables : shared_.pools()) {
        for (const uint32_t cell : tables->cells_of(slot_, common, std::max(tables->length(slot_) - common, 0))) {
            if (tables->pool().references(static_cast<int32_t>(cell)) > 1) {
                return true;
            }
        }
    }
    return tokens_in_use(held_prefix()) > common;
}

// Cuts the KV back to the prompt, and returns how many tokens are left. A sliding window or a recurrent state may have
// moved past that point. For KV from a file, one of the file's checkpoints then brings it back. Other KV may share
// its window with other slots, and the window's pool may have no room for the copy that a checkpoint would make.
int32_t SlotKv::keep_common_tokens(const Request & request) {
    int32_t tokens = reusable_tokens(request);
    if (!cache().can_resume(slot_, request.prefix, tokens) && is_from_file_) {
        snapshot_if_mostly_lost(tokens);
        tokens = load_best_checkpoint(shared_.setup().contexts, slots_, slot_, request.prefix, tokens);
    } else if (is_publishable()) {
        tokens = cache().prepare_to_truncate(slot_, held_prefix(), tokens);
    } else if (!cache().can_resume(slot_, request.prefix, tokens)) {
        tokens = 0;
    }
    is_from_file_ = false;
    tokens = cache().truncate(slot_, request.prefix, tokens);
    slots_.set_kv_tokens(slot_, tokens);
    return tokens;
}

// Chooses between computed KV and KV of another origin, given that the request can reuse `own` of the `held` tokens in
// its slot. Shifted KV keeps the request out of the index, and restored KV keeps it out of the store. So either must
// save a whole block, and not just the first tokens of a chat template. One token is enough if the prompt continues at
// least a quarter of a restored slot.
SlotKv::State SlotKv::better_origin(const Request & request, int32_t own, int32_t held) const {
    if (!owner_.scope.shares || (origin() == State::computed && !shared_.setup().saves_slots)) {
        return State::computed;
    }
    const auto reusable = [&](State other) {
        return std::max(indexed_tokens(request, other), origin() == other ? own : 0);
    };
    const int32_t computed = reusable(State::computed);
    const int32_t restored = reusable(State::restored);
    if (origin() == State::shifted && own - std::max(computed, restored) >= cache().block_size()) {
        return State::shifted;
    }
    const bool continues_file = origin() == State::restored && 4 * own >= held;
    return restored - computed >= (continues_file ? 1 : cache().block_size()) ? State::restored : State::computed;
}

// 3. The planner admits the request.

// An answer that was preempted resumes no later than where it was, because its last tokens may be unconfirmed drafts.
Start SlotKv::find_start(const Request & request) const {
    const Slots::Status status = slots_.status(slot_);
    Start start;
    if (state_ == State::swapped || state_ == State::lost) {
        start.blocks = cache().blocks_of(std::max(request.length(), status.kv_tokens));
        start.restores = true;
        start.waits = state_ == State::lost;
    } else if (tokens_after_shifting_ > 0) {
        start = continuing(tokens_after_shifting_, blocks_for(request, 0));
    } else {
        start = shared_.kv().find(request, status.phase == Slots::Phase::decode ? status.kv_tokens : INT32_MAX);
        cache().consider_continuing(request.prefix, slot_, start);
    }
    return start;
}

// The request goes on from swapped KV, from the slot's own KV, or else from the index. Later tokens must fill blocks
// that can be published, so a last block that is shared and partly full is copied first (unshare_tail).
void SlotKv::start(Request & request, Start start) {
    if (std::vector<int32_t> points = refill_.points_to_save(); !points.empty()) {
        shared_.kv().start_recomputing(request, std::move(points)); // See prepare_shift.
        return;
    }
    const Slots::Phase phase = slots_.status(slot_).phase;
    const bool is_swapped = state_ == State::swapped;
    owns_cells_ = is_swapped && phase == Slots::Phase::decode;
    if (is_swapped) {
        swap_in();
        if (phase == Slots::Phase::started && state_ != State::lost) {
            publish_restored();
            keep_common_tokens(request);
            shared_.unshare_tail(slot_);
        }
        start = continuing(cache().length(slot_));
    } else if (start.fork_of != slot_ && state_ == State::shifted) {
        clear();
    } else if (start.fork_of != slot_) {
        cache().release(slot_);
    } else if (tokens_after_shifting_ == 0) {
        shared_.unshare_tail(slot_);
    }
    if (state_ != State::lost) {
        state_ = counts_as_shifted_ ? State::shifted : origin();
    }
    shared_.kv().start(request, start, follows_from_tokens());
    if (phase != Slots::Phase::decode && tokens_after_shifting_ == 0) {
        slots_.set_kv_tokens(slot_, request.computed());
    }
    if (reuse_.tokens < 0) {
        reuse_ = {request.computed(), start.tokens_in_blocks};
    }
}

// --cache-reuse first copies the cells that are shared, so it may need a block for every block of the prompt.
//
// A shift leaves gaps in a sequence's blocks. The pool fills such gaps once no block is published, so a shifted
// sequence that has the pool to itself always fits, even if it seems to need more blocks than are available.
int64_t SlotKv::blocks_for(const Request & request, int32_t tokens) const {
    if (state_ != State::shifted) {
        return cache().blocks_to_append(slot_, tokens);
    }
    if (shared_.pools().empty()) { // The blocks are only counted.
        const int32_t more = tokens_after_shifting_ > 0 ? request.length() - cache().length(slot_) : tokens;
        return cache().blocks_to_append(slot_, std::max(more, 0));
    }
    const int64_t blocks =
        tokens_after_shifting_ > 0
            ? cache().blocks_of(request.length() - (shifts_shared_cells(request) ? 0 : tokens_after_shifting_)) + 1
            : cache().blocks_to_append(slot_, tokens);
    const Pool & pool = shared_.pools()[0]->pool();
    const bool takes_any_cell = pool.used_cells() == cache().length(slot_) &&
                                pool.pinned_blocks() == pool.cached_blocks() && pool.usable_blocks() == pool.blocks();
    return takes_any_cell ? std::min(blocks, cache().available_blocks()) : blocks;
}

// --cache-reuse needs all of the slot's keys in the sliding window, but other sequences may have taken those cells
// while the request waited. The prompt is then computed from its start, within the blocks that the step has for it.
CacheReport SlotKv::before_prompt(Request & request) {
    if (tokens_after_shifting_ > 0 && !cache().can_resume(slot_, request.prefix, 1)) {
        clear();
        reuse_ = {};
        start(request, {});
    }
    if (!owner_.scope.shares) {
        return {0, 0, "private"};
    }
    return shared_.history().explain(in_scope(request.prefix, State::computed), request.reusable(), reuse_);
}

// 4. The server has taken a step.

void SlotKv::sync(Request * request) {
    const Slots::Status status = slots_.status(slot_);
    if (status.phase != Slots::Phase::started) {
        tokens_after_shifting_ = 0;
    }
    if (request != nullptr && request->is_running() && tokens_after_shifting_ == 0) {
        shared_.kv().advance(*request, measure(status));
    } else if (request == nullptr && state_ != State::swapped) {
        const bool was_empty = state_ == State::empty && cache().length(slot_) == 0;
        cache().set_length(slot_, measure(status));
        // The server has dropped the tokens, or a failed batch has left it with tokens whose KV is missing.
        if (status.phase <= Slots::Phase::started &&
            (status.kv_tokens == 0 ? !was_empty : status.kv_tokens != cache().length(slot_))) {
            clear();
        }
    }
}

// 5. The request is preempted, or its context is shifted.

// The server computes an image only as part of a prompt, so an answer about an image cannot be recomputed.
void SlotKv::stop(Request & request) {
    const bool decodes = slots_.status(slot_).phase == Slots::Phase::decode;
    tokens_after_shifting_ = 0;
    if (state_ == State::shifted || (follows_from_tokens() && decodes && !request.prefix.inputs.empty())) {
        swap_out();
    }
    shared_.kv().stop(request, follows_from_tokens());
    if (follows_from_tokens() && !decodes) {
        slots_.set_kv_tokens(slot_, 0);
    }
}

void SlotKv::swap_out() {
    if (slots_.status(slot_).kv_tokens > 0) {
        std::optional<std::string> bytes = shared_.copy_out(slot_);
        state_before_swap_ = std::exchange(state_, bytes ? State::swapped : State::lost);
        swapped_ = std::move(bytes).value_or("");
    }
    cache().release(slot_);
}

void SlotKv::swap_in() {
    shared_.evict_until_free(cache().blocks_of(slots_.status(slot_).kv_tokens));
    state_ = shared_.copy_in(slot_, std::exchange(swapped_, {})) ? state_before_swap_ : State::lost;
    cache().set_length(slot_, measure(slots_.status(slot_)));
}

// A context shift moves cells for every sequence that shares them. Swapping the slot out and in again gives it cells of
// its own, in blocks that the planner has counted. If the shift needs keys that the sliding window has lost, the
// request runs once more in between, and recomputes them while its own KV is swapped out.
bool SlotKv::prepare_shift(Request & request) {
    CellTables * window = shared_.window();
    if (state_ == State::swapped) {
        refill_.save(*window, slot_, request.computed());
        return refill_.points_to_save().empty();
    }
    remember_prefix(request);
    const bool was_shifted = std::exchange(state_, State::shifted) == State::shifted;
    if (!was_shifted && !owner_.scope.shares) {
        cache().purge(request.prefix, slot_); // After the shift, its tokens would not find what it has published.
    }
    // Without blocks, only the answers of one request share cells, and they have the same first tokens.
    if (cache().keeps_whole_sequences() && window == nullptr && tokens_in_use(request.prefix) <= shift_.kept) {
        shared_.kv().start(request, continuing(request.computed()), false);
        return false;
    }
    if (window != nullptr && !refill_.is_planned()) {
        const int32_t length = slots_.status(slot_).kv_tokens;
        const int32_t rest = length - shift_.kept;
        const int32_t dropped = std::clamp(shift_.dropped != 0 ? shift_.dropped : rest / 2, 0, std::max(0, rest - 1));
        refill_.plan(*window, slot_, length, {shift_.kept, dropped}, was_shifted);
    }
    return !was_shifted || !owns_cells_ || !refill_.points_to_save().empty();
}

void SlotKv::on_shift(const Request & request) {
    const int32_t length = slots_.status(slot_).kv_tokens;
    if (CellTables * window = shared_.window()) {
        refill_.restore(*window, slot_, length);
        if (!window->has_whole_window(slot_)) {
            fail(GGML_PAGED_INTERNAL, "after the context shift, the sliding window lacks keys");
        }
    } else if (cache().keeps_whole_sequences() && !cache().can_resume(slot_, request.prefix, length)) {
        fail(GGML_PAGED_UNSUPPORTED, "the context shift brings back keys that the sliding window has lost, and this "
                                     "model's cache cannot take them back: raise -c, or lower n_keep");
    }
}

// 6. The request ends, and in time the KV is evicted.

// A private request's KV stays only if a client may still save it.
void SlotKv::on_end(const Request * request) {
    if (request != nullptr) {
        remember_prefix(*request);
        add_to_history(*request);
        refill_ = {};
        shared_.kv().finish(*request);
        // If the client left while its request was preempted, nobody wants what the request had computed.
        if ((!request->is_running() || state_ == State::swapped) && reuse_.tokens >= 0) {
            clear();
            cache().discard(request->prefix, std::max(reuse_.tokens, tokens_in_use(request->prefix)));
        }
    }
    if (!owner_.scope.shares && !shared_.setup().saves_slots && slots_.status(slot_).task < 0) {
        clear();
    }
}

// After a context shift, the tokens of the request's answer are stale.
void SlotKv::add_to_history(const Request & request) {
    if (owner_.scope.shares && reuse_.tokens >= 0) {
        Prefix text = in_scope(request.prefix, State::computed);
        text.tokens.resize(
            std::min(origin() == State::shifted ? request.prompt_length : INT32_MAX, request.computed()));
        shared_.history().add(std::move(text), request.prompt_length);
    }
}

// Erasing needs the tokens that were published, which the slot no longer has once it is evicted or shifted.
void SlotKv::remember_prefix(const Request & request) {
    if (shared_.setup().saves_slots && origin() != State::shifted) {
        owner_.published = request.prefix;
    }
}

// KV is swapped out if a client may still save the idle slot, or if a request counts on the file's KV.
void SlotKv::give_up_blocks() {
    const bool is_idle = slots_.status(slot_).phase == Slots::Phase::idle;
    if (is_idle ? shared_.setup().saves_slots && owner_.scope.shares : state_ == State::restored) {
        take_sequence_snapshot();
        swap_out();
    } else {
        evict();
    }
}

bool SlotKv::take_sequence_snapshot() {
    const bool takes = cache().keeps_whole_sequences() && is_publishable();
    if (takes) {
        cache().take_sequence_snapshot(slot_, held_prefix());
    }
    return takes;
}

// Published blocks need no copy: they stay cached in the pool until their room is needed.
void SlotKv::evict() {
    take_sequence_snapshot();
    clear();
}

void SlotKv::clear() {
    drop();
    slots_.set_kv_tokens(slot_, 0);
}

void SlotKv::drop() {
    cache().release(slot_);
    state_ = State::empty;
    std::string().swap(swapped_);
    is_from_file_ = false;
    tokens_after_shifting_ = 0;
}

// The same tokens may be in the index twice: as computed KV, and as KV from a file.
void SlotKv::erase() {
    const std::array<Prefix, 2> erased = {slots_.held(slot_), std::exchange(owner_.published, {})};
    drop();
    shared_.history().erase(in_scope({}, State::computed).scope);
    for (const Prefix & tokens : erased) {
        for (const State origin : {State::computed, State::restored}) {
            const Prefix prefix = in_scope(tokens, origin);
            cache().erase(prefix, tokens_in_use(prefix));
        }
    }
}

void SlotKv::before_restore(const Scope & scope) {
    state_ = State::restored;
    is_from_file_ = true;
    owner_ = {scope, {}};
}

} // namespace ggml_paged
