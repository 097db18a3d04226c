#include "cpp/server/slot_scheduler.h"

#include "cpp/common/error.h"
#include "cpp/common/stopwatch.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/options.h"
#include "cpp/llama/paged_context.h"
#include "cpp/llama/pool_size.h"
#include "cpp/server/echo/echo.h"
#include "cpp/server/memory/slot_file.h"
#include "cpp/server/slot_kv.h"

#include <algorithm>

namespace ggml_paged {
namespace {

using Phase = Slots::Phase;

} // namespace

struct SlotScheduler::Slot {
    int32_t id;
    SlotKv kv;
    int task = -1;
    bool is_unplanned = false;   // This is true from a task's launch until the planner has its request.
    Request * request = nullptr; // This is null while the planner does not schedule the task.

    // The slot copies the prompt of this task, whose KV is in this state.
    int parent = -1;
    SlotKv::State parents_state = SlotKv::State::empty;
};

SlotScheduler::SlotScheduler(Slots & slots, const ServerSetup & setup)
    : server_(slots), setup_(setup), context_(*setup.contexts[0]), cache_(std::make_unique<SlotCache>(setup)),
      rotation_(setup.slots), latencies_(setup.slots) {
    ggml_paged_scheduler_params params;
    ggml_paged_scheduler_defaults(&params, sizeof(params));
    params.batch_tokens = static_cast<int32_t>(llama_n_batch(&context_));
    params.max_sequences = setup.slots;
    params.watermark = setup.options.watermark;
    const int32_t target_ms = setup.options.target_tbt_ms;
    params.target_tbt = target_ms < 0 ? double{GGML_PAGED_TARGET_TBT_AUTO} : target_ms / 1000.0;
    planner_ = std::make_unique<Planner>(cache_->kv().cache(), static_cast<SequenceOwner &>(*this), params);
    if (const PagedContext * paged = PagedContext::of(context_); paged != nullptr && paged->runs_on_one_gpu()) {
        planner_->budget().use_micro_batches(static_cast<int32_t>(llama_n_ubatch(&context_)));
    }
    drafts_ = SlotDrafts::create(setup, *planner_);
    model_drafts_ = ModelDrafts::create(setup, *planner_);
    setup.owners->resize(setup.slots);
    slots_.reserve(setup.slots);
    for (int32_t id = 0; id < setup.slots; ++id) {
        slots_.push_back({id, SlotKv(id, slots, *cache_, *planner_)});
    }
}

// The server may only be going to sleep.
SlotScheduler::~SlotScheduler() {
    guard([&] { write_store(); });
}

bool SlotScheduler::shares() const {
    return cache_->kv().shares();
}

int64_t SlotScheduler::arrival(int32_t priority) const {
    return planner_->arrival(priority);
}

Start SlotScheduler::find_start(const Request & request) const {
    return slots_[request.sequence].kv.find_start(request);
}

void SlotScheduler::start(Request & request, const Start & start) {
    Slot & slot = slots_[request.sequence];
    slot.kv.start(request, start);
    for (Slot & child : slots_) {
        if (child.parent == slot.task) {
            child.parents_state = slot.kv.state();
        }
    }
}

void SlotScheduler::stop(Request & request) {
    slots_[request.sequence].kv.stop(request);
}

int64_t SlotScheduler::blocks_for(const Request & request, int32_t tokens) const {
    return slots_[request.sequence].kv.blocks_for(request, tokens);
}

// The planner's drafts need a batch whose every token it has planned. The server adds all accepted drafts to a slot
// before it asks whether the context is full, so they must leave room for two more tokens, or the answer ends early.
int32_t SlotScheduler::drafts_of(const Request & request) const {
    if (drafts_ && (!request.drafter || has_unplanned_tokens_)) {
        return 0;
    }
    return std::clamp(setup_.slot_tokens - request.length() - 2, 0, server_.max_drafts(request.sequence));
}

template <typename Predicate>
SlotScheduler::Slot * SlotScheduler::least_recently_used(const Predicate & qualifies) {
    Slot * oldest = nullptr;
    int64_t oldest_use = INT64_MAX;
    for (Slot & slot : slots_) {
        const Slots::Status status = server_.status(slot.id);
        if (status.kv_tokens > 0 && status.last_used < oldest_use && qualifies(slot, status.phase)) {
            oldest = &slot;
            oldest_use = status.last_used;
        }
    }
    return oldest;
}

int64_t SlotScheduler::swapped_bytes() const {
    int64_t bytes = 0;
    for (const Slot & slot : slots_) {
        bytes += slot.kv.swapped_bytes();
    }
    return bytes;
}

// Idle slots go before slots whose request is waiting to reuse what they hold. If an idle slot's KV then overflows the
// swap space, the least recently used of the idle slots there are cleared.
bool SlotScheduler::evict_kept_request() {
    const auto has_blocks = [&](const Slot & slot) {
        return slot.kv.state() != SlotKv::State::swapped && slot.kv.state() != SlotKv::State::lost;
    };
    const auto is_idle = [&](const Slot & slot, Phase) { return slot.task < 0 && has_blocks(slot); };
    const auto is_waiting = [&](const Slot & slot, Phase phase) {
        return phase == Phase::started && slot.request != nullptr && !slot.request->is_running() && has_blocks(slot);
    };
    const auto is_idle_in_swap = [&](const Slot & slot, Phase) {
        return slot.task < 0 && !has_blocks(slot) && &slot != slot_to_save_;
    };
    Slot * slot = least_recently_used(is_idle);
    slot = slot != nullptr ? slot : least_recently_used(is_waiting);
    if (slot == nullptr) {
        return false;
    }
    slot->kv.give_up_blocks();
    while (swapped_bytes() > cache_->swap_bytes() && (slot = least_recently_used(is_idle_in_swap)) != nullptr) {
        slot->kv.clear();
    }
    return true;
}

void SlotScheduler::update() {
    llama_synchronize(&context_); // The step's time is read next, so its batch must have finished.
    if (const std::optional<int32_t> failed = drafts_ ? drafts_->end_step() : std::nullopt) {
        slots_[*failed].kv.clear();
    }
    if (const std::optional<double> start = std::exchange(step_start_, std::nullopt)) {
        const double seconds = now_in_seconds() - *start;
        planner_->count_step(seconds);
        if (const int32_t tokens = std::exchange(prefill_tokens_, 0)) {
            cache_->note_token_seconds(seconds / tokens);
        }
    }
    for (Slot & slot : slots_) {
        update(slot);
    }
}

void SlotScheduler::update(Slot & slot) {
    if (slot.kv.state() == SlotKv::State::lost) {
        server_.fail(slot.id, "the request was preempted, and its KV could not be kept in host memory");
        slot.kv.clear();
    }
    Slots::Status status = server_.status(slot.id);
    if (slot.task >= 0 && slot.task != status.task) {
        end(slot, status);
    }
    if (status.task >= 0 && slot.task < 0) {
        begin(slot, status.task);
        status = server_.status(slot.id);
    }
    if (slot.is_unplanned && status.phase != Phase::awaits_parent) {
        add_request(slot, status);
    }
    const bool is_running = slot.request != nullptr && slot.request->is_running();
    if (is_running) {
        append_new_tokens(*slot.request, status);
    }
    slot.kv.sync(slot.request);
    if (is_running && status.will_shift && slot.kv.prepare_shift(*slot.request)) {
        planner_->requeue(*slot.request);
    }
}

void SlotScheduler::begin(Slot & slot, int task_id) {
    const SlotTask task = server_.task(slot.id);
    slot.kv.on_launch(task.scope);
    slot.task = task_id;
    slot.parent = task.parent;
    slot.is_unplanned = true;
    if (setup_.drafters != nullptr) {
        if (server_.status(slot.id).kv_tokens == 0) {
            setup_.drafters->clear(slot.id);
        }
        setup_.drafters->on_start(slot.id, task.scope);
    }
    server_.apply_adapters(slot.id);
    rotation_.on_launch(slot.id);
    latencies_.on_launch(slot.id, task.options.received, task.parent >= 0);
}

// An answer that has forked from its parent's prompt holds blocks already, so it starts as running.
void SlotScheduler::add_request(Slot & slot, const Slots::Status & status) {
    slot.is_unplanned = false;
    SlotTask task = server_.task(slot.id);
    if (task.prompt.tokens.empty()) {
        return;
    }
    Request request;
    request.drafter = drafts_ ? drafts_->drafter_for(task) : std::nullopt;
    request.acceptance = model_drafts_ ? std::optional(Acceptance()) : std::nullopt;
    request.prefix = std::move(task.prompt);
    request.prompt_length = request.length();
    request.share = task.scope.shares;
    request.has_token_budget = setup_.options.target_tbt_ms != 0;
    request.message_starts = std::move(task.message_starts);
    request.micro_batch_tokens = static_cast<int32_t>(llama_n_ubatch(&context_));
    request.can_split = task.can_split;
    request.max_reuse = task.max_reuse;
    request.max_chunk = scores_prompt(task.options) ? spare_outputs : INT32_MAX;
    request.priority = task.options.priority;
    request.rank = {task.options.arrival, status.task};
    request.sequence = slot.id;
    if (slot.parent >= 0 && status.kv_tokens > 0) {
        slot.kv.on_fork(slot.parents_state);
    } else {
        offer_idle_slots(slot, request.prefix);
    }
    request.prefix = slot.kv.on_request(request, task);
    slot.request = &planner_->add(std::move(request), status.phase == Phase::decode);
    if (slot.request->is_running()) {
        slot.kv.start_forked(*slot.request);
    }
}

// An index of whole sequences lacks the KV that is still in idle slots. It gets any that the prompt has more use for
// than for its own slot's.
void SlotScheduler::offer_idle_slots(const Slot & slot, const Prefix & prompt) {
    const Coordinator & cache = cache_->kv().cache();
    if (!cache.keeps_whole_sequences()) {
        return;
    }
    int32_t best = slot.kv.common_tokens(prompt);
    for (Slot & other : slots_) {
        const int32_t common =
            other.task < 0 && other.kv.may_reuse(slot.kv.scope()) ? other.kv.common_tokens(prompt) : 0;
        if (common >= best + cache.block_size() &&
            SequenceSnapshots::is_worth_restoring(common, cache.length(other.id)) &&
            other.kv.take_sequence_snapshot()) {
            best = common;
        }
    }
}

// The tokens that were not computed at the last update are read again, because they may have stood for drafts.
//
// After a context shift the request's token ids are stale. That is harmless, because only their count is used from then
// on.
void SlotScheduler::append_new_tokens(Request & request, const Slots::Status & status) {
    std::vector<int32_t> & tokens = request.prefix.tokens;
    const int32_t length = status.kv_tokens + status.pending_tokens;
    if (status.phase == Phase::started) {
        return;
    }
    request.pending_tokens = status.pending_tokens;
    const int32_t settled = std::max(request.computed(), request.prompt_length);
    if (status.phase == Phase::decode || length >= settled) {
        tokens.resize(std::min({request.length(), settled, length}));
    }
    while (request.length() < length) {
        tokens.push_back(server_.token(request.sequence, request.length()));
    }
}

void SlotScheduler::end(Slot & slot, const Slots::Status & status) {
    if (slot.request != nullptr && slot.request->is_running()) {
        append_new_tokens(*slot.request, status);
        slot.kv.sync(slot.request);
    }
    if (drafts_ && slot.request != nullptr) {
        try_or_skip([&] { planner_->speculation()->remember(*slot.request); });
    }
    slot.kv.on_end(slot.request);
    if (slot.request != nullptr) {
        planner_->remove(*std::exchange(slot.request, nullptr));
    }
    if (setup_.drafters != nullptr) {
        setup_.drafters->on_end(slot.id);
    }
    slot.task = slot.parent = -1;
    slot.is_unplanned = false;
    slot.kv.sync(nullptr);
}

bool SlotScheduler::may_reuse(int32_t slot, const Scope & scope) const {
    return slots_[slot].kv.may_reuse(scope);
}

bool SlotScheduler::can_shift(int32_t slot, const Prefix & prompt) const {
    return slots_[slot].kv.can_shift(prompt);
}

int32_t SlotScheduler::indexed_tokens(int32_t slot, const Prefix & prompt) const {
    return slots_[slot].kv.indexed_tokens(prompt);
}

void SlotScheduler::before_launch(int32_t slot, const Scope & scope) {
    slots_[slot].kv.before_launch(scope);
}

// A rejected draft brings keys back into the window, so no token of its step may need their cells. That holds if the
// whole step fits beside a full window for each slot. A window's pool as large as the context never runs short.
int32_t SlotScheduler::max_step_tokens() const {
    const CellTables * window = cache_->window();
    const auto decodes = [](const Slot & slot) { return slot.request != nullptr && slot.request->pending_tokens > 0; };
    if (window == nullptr || setup_.drafters == nullptr || window->cells().size() >= llama_n_ctx(&context_) ||
        std::none_of(slots_.begin(), slots_.end(), decodes)) {
        return INT32_MAX;
    }
    return window->pool().cells() - setup_.slots * (static_cast<int32_t>(window->attention_window().size) - 1);
}

// A speech or realtime task takes blocks without a plan, and the pool never evicts while it places tokens. So no block
// stays cached while one runs.
void SlotScheduler::plan() {
    recomputes_.clear();
    shifting_.clear();
    has_unplanned_tokens_ = false;
    for (const Slot & slot : slots_) {
        const bool is_ours = slot.request != nullptr || slot.is_unplanned;
        server_.set_budget(slot.id, {is_ours});
        has_unplanned_tokens_ |= !is_ours && slot.task >= 0 && server_.status(slot.id).phase > Phase::started;
    }
    const bool has_step = !planner_->plan(max_step_tokens()).empty();
    if (has_step) {
        limit_outputs();
        rotation_.keep_one_batch(*planner_, server_);
    } else if (planner_->waits_for_memory()) {
        pause_for_memory();
    }
    cache_->evict_until_free(has_unplanned_tokens_ ? cache_->kv().cache().max_blocks() : planner_->promised_blocks());
    if (!has_step) {
        return;
    }
    planner_->compact_cache();
    if (model_drafts_) {
        model_drafts_->before_step();
    }
    peak_running_ = std::max(peak_running_, static_cast<int64_t>(planner_->running().size()));
    const double now = now_in_seconds();
    step_start_ = now;
    for (const Planner::Grant & grant : planner_->grants()) {
        if (slots_[grant.request->sequence].kv.state() != SlotKv::State::lost) {
            grant_budget(*grant.request, grant.tokens, grant.drafts);
            latencies_.on_step(grant.request->sequence, now);
            prefill_tokens_ += planner_->is_prefilling() ? grant.tokens : 0;
        }
    }
}

// The prompts that are scored share the batch's spare outputs, in order of rank.
void SlotScheduler::limit_outputs() {
    const std::vector<Planner::Grant> & grants = planner_->grants();
    int32_t outputs_left = spare_outputs;
    for (size_t i = 0; i < grants.size();) {
        Request & request = *grants[i].request;
        const int32_t outputs = request.max_chunk < INT32_MAX && !grants[i].is_decode ? grants[i].tokens : 0;
        if (outputs > outputs_left) {
            planner_->revoke(request);
        } else {
            outputs_left -= outputs;
            ++i;
        }
    }
}

// An answer that recomputes tokens goes on only in the next step, because the server drafts and takes its checkpoint
// for a rollback before the batch is computed. The server does not count a prompt's images against its budget.
void SlotScheduler::grant_budget(Request & request, int32_t tokens, int32_t drafts) {
    const int32_t slot = request.sequence;
    const Slots::Status status = server_.status(slot);
    const int32_t text_tokens = tokens - request.prefix.input_tokens_at(request.computed());
    SlotBudget budget{false, request.can_split ? text_tokens : INT32_MAX, drafts};
    if (status.phase == Phase::decode) {
        if (const int32_t behind = std::min(status.kv_tokens - request.computed(), tokens); behind > 0) {
            recomputes_.push_back({slot, request.computed(), behind});
            recomputed_tokens_ += behind;
        }
        budget.waits = tokens < request.uncomputed() || request.computed() < status.kv_tokens;
        if (status.will_shift && !budget.waits) {
            shifting_.push_back(slot);
        }
    }
    server_.set_budget(slot, budget);
}

// A slot is idle if the server has refused to shift it.
void SlotScheduler::after_shift(Slot & slot) {
    if (server_.status(slot.id).phase != Phase::decode) {
        return;
    }
    if (setup_.drafters != nullptr) {
        setup_.drafters->set_tokens(slot.id, server_.held(slot.id).tokens);
    }
    try {
        slot.kv.on_shift(*slot.request);
    } catch (const std::exception & error) {
        server_.fail(slot.id, error.what());
        slot.kv.clear();
    }
}

void SlotScheduler::start_batch() {
    for (const int32_t slot : shifting_) {
        after_shift(slots_[slot]);
    }
    for (const Recompute & recompute : recomputes_) {
        server_.add_to_batch(recompute.slot, recompute.first, recompute.count);
    }
}

CacheReport SlotScheduler::before_prompt(int32_t slot) {
    Request * request = slots_[slot].request;
    if (request == nullptr) {
        return {};
    }
    const CacheReport report = slots_[slot].kv.before_prompt(*request);
    if (setup_.log) {
        setup_.log("task " + std::to_string(request->id()) + ": " + describe(report));
    }
    return report;
}

void SlotScheduler::on_token(int32_t slot) {
    latencies_.on_token(slot, now_in_seconds());
}

void SlotScheduler::before_save(int32_t slot) {
    SlotKv & kv = slots_[slot].kv;
    if (kv.state() == SlotKv::State::swapped) {
        slot_to_save_ = &slots_[slot];
        planner_->preempt_until_available(cache_->kv().cache().blocks_of(server_.status(slot).kv_tokens));
        slot_to_save_ = nullptr;
        kv.swap_in();
        update(slots_[slot]);
    }
}

// A file for everyone stays as stock wrote it, unless it might later be taken for one of some adapter.
void SlotScheduler::after_save(int32_t slot, const std::string & file, bool has_adapters) {
    if (const Scope & scope = slots_[slot].kv.scope(); has_adapters || !(scope == Scope())) {
        add_scope_to_slot_file(file, scope);
    }
}

// A private request's file goes to its salt, and to nobody if it had none.
void SlotScheduler::before_restore(int32_t slot, const std::string & file, const Scope & owner) {
    const int64_t blocks = cache_->kv().cache().blocks_of(tokens_in_slot_file(file, setup_.slot_tokens));
    slots_[slot].kv.evict();
    planner_->preempt_until_available(blocks);
    cache_->evict_until_free(blocks);
    Scope scope = scope_in_slot_file(file).value_or(owner);
    scope.shares |= !scope.salt.empty();
    slots_[slot].kv.before_restore(scope);
    if (setup_.drafters != nullptr) {
        setup_.drafters->clear(slot);
    }
}

void SlotScheduler::before_erase(int32_t slot) {
    if (setup_.drafters != nullptr) {
        setup_.drafters->erase(slot, slots_[slot].kv.scope().salt);
    }
    if (drafts_) {
        planner_->speculation()->forget(slots_[slot].kv.scope().salt);
    }
    slots_[slot].kv.erase();
}

bool SlotScheduler::has_memory_on_demand() const {
    return !cache_->pools().empty() && cache_->on_demand_bytes().has_value();
}

void SlotScheduler::release_memory() {
    while (evict_kept_request()) {
    }
    cache_->release_memory();
}

void SlotScheduler::save_store() {
    update();
    write_store();
}

void SlotScheduler::write_store() {
    if (!setup_.options.store.empty()) {
        for (Slot & slot : slots_) {
            slot.kv.take_sequence_snapshot();
        }
        cache_->save();
    }
}

ServerStats SlotScheduler::stats() const {
    ServerStats stats;
    std::vector<int32_t> running;
    for (const Slot & slot : slots_) {
        if (slot.request != nullptr ? slot.request->is_running() : slot.task >= 0) {
            running.push_back(slot.id);
        }
    }
    stats.swap_bytes = swapped_bytes();
    cache_->add_stats(stats, running);
    stats.running = static_cast<int64_t>(planner_->running().size());
    stats.peak_running = peak_running_;
    stats.waiting = static_cast<int64_t>(planner_->waiting().size());
    stats.preemptions = planner_->preemptions();
    stats.recomputed_tokens = recomputed_tokens_;
    stats.latencies = latencies_.histograms();
    if (const PagedContext * paged = PagedContext::of(context_)) {
        stats.op_runs = paged->stats().op_runs;
    }
    return stats;
}

} // namespace ggml_paged
