#include "cpp/server/slot_scheduler.h"

#include "cpp/common/stopwatch.h"
#include "cpp/llama/options.h"
#include "cpp/llama/paged_context.h"
#include "cpp/scheduler/planner.h"
#include "cpp/server/echo/echo.h"
#include "cpp/server/memory/indexed_memory.h"
#include "cpp/server/memory/slot_file.h"
#include "cpp/server/memory/stock_memory.h"

#include <algorithm>

namespace ggml_paged {
namespace {

using Phase = Slots::Phase;

std::unique_ptr<SlotMemory> memory_for(Slots & slots, const ServerSetup & setup) {
    if (const char * reason = why_not_indexed(slots, setup)) {
        return std::make_unique<StockMemory>(slots, setup, default_options().block_size, reason);
    }
    return std::make_unique<IndexedMemory>(slots, setup, default_options().block_size);
}

std::optional<int64_t> on_demand_bytes(const Slots & slots) {
    std::optional<int64_t> total;
    for (const llama_context * context : slots.contexts()) {
        const PagedContext * paged = PagedContext::of(*context);
        if (const std::optional<int64_t> bytes = paged != nullptr ? paged->on_demand_bytes() : std::nullopt) {
            total = total.value_or(0) + *bytes;
        }
    }
    return total;
}

} // namespace

Prefix in_scope(Prefix prefix, const Scope & scope, bool is_restored) {
    const std::string name = scope.adapters + (scope.salt.empty() ? "" : "/" + scope.salt);
    prefix.scope = !scope.shares ? private_scope() : is_restored ? "restored " + name : name;
    prefix.storable = scope.shares && !is_restored;
    return prefix;
}

SlotScheduler::SlotScheduler(Slots & slots, const ServerSetup & setup)
    : slots_(slots), context_(*slots.contexts()[0]), memory_(memory_for(slots, setup)), is_unplanned_(slots.count()),
      rotation_(slots.count()), latencies_(slots.count()) {
    ggml_paged_scheduler_params params;
    ggml_paged_scheduler_defaults(&params, sizeof(params));
    params.batch_tokens = static_cast<int32_t>(llama_n_batch(&context_));
    params.max_sequences = slots.count();
    params.watermark = setup.options.watermark;
    const int32_t target_ms = setup.options.target_tbt_ms;
    params.target_tbt = target_ms < 0 ? double{GGML_PAGED_TARGET_TBT_AUTO} : target_ms / 1000.0;
    planner_ = std::make_unique<Planner>(*memory_, memory_->blocks(), memory_->block_size(), params);
    if (const PagedContext * paged = PagedContext::of(context_); paged != nullptr && paged->runs_on_one_gpu()) {
        planner_->budget().use_micro_batches(static_cast<int32_t>(llama_n_ubatch(&context_)));
    }
}

SlotScheduler::~SlotScheduler() = default;

int64_t SlotScheduler::arrival(int32_t priority) const {
    return planner_->arrival(priority);
}

void SlotScheduler::update() {
    llama_synchronize(&context_); // Blocks may be copied next, so the last batch must have finished.
    if (const std::optional<double> start = std::exchange(step_start_, std::nullopt)) {
        const double seconds = now_in_seconds() - *start;
        planner_->count_step(seconds);
        if (const int32_t tokens = std::exchange(prefill_tokens_, 0)) {
            memory_->note_token_seconds(seconds / tokens);
        }
    }
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        update(slot);
    }
}

void SlotScheduler::update(int32_t slot) {
    SlotState & state = memory_->state(slot);
    if (std::exchange(state.lost, false)) {
        slots_.fail(slot, "the request was preempted, and its KV could not be kept in host memory");
        memory_->clear(slot);
    }
    Slots::Status status = slots_.status(slot);
    if (state.task >= 0 && state.task != status.task) {
        end(slot, status);
    }
    if (status.task >= 0 && state.task < 0) {
        begin(slot, status);
        status = slots_.status(slot);
    }
    if (is_unplanned_[slot] && status.phase != Phase::awaits_parent) {
        add_request(slot, status);
    }
    if (state.request != nullptr && state.request->is_running()) {
        append_new_tokens(*state.request, status);
    }
    memory_->sync(slot);
    if (status.will_shift && state.request != nullptr && state.request->is_running() && memory_->prepare_shift(slot)) {
        planner_->requeue(*state.request);
    }
}

void SlotScheduler::begin(int32_t slot, const Slots::Status & status) {
    SlotState & state = memory_->state(slot);
    const SlotTask task = slots_.task(slot);
    if (status.kv_tokens == 0 || status.phase > Phase::started) {
        memory_->clear(slot); // The server has dropped the old tokens as it launched the task.
    } else if (status.phase == Phase::awaits_parent || !may_reuse(slot, task.scope)) {
        memory_->evict_slot(slot);
    }
    state.task = status.task;
    state.parent = task.parent;
    state.scope = task.scope;
    state.published = {};
    if (Drafters * drafters = slots_.drafters()) {
        if (slots_.status(slot).kv_tokens == 0) {
            drafters->clear(slot);
        }
        drafters->on_start(slot, task.scope);
    }
    is_unplanned_[slot] = true;
    slots_.apply_adapters(slot);
    rotation_.on_launch(slot);
    latencies_.on_launch(slot, task.options.received, task.parent >= 0);
}

// An answer that has forked from its parent's prompt holds blocks already, so it starts as running.
void SlotScheduler::add_request(int32_t slot, const Slots::Status & status) {
    is_unplanned_[slot] = false;
    SlotTask task = slots_.task(slot);
    if (task.prompt.tokens.empty()) {
        return;
    }
    SlotState & state = memory_->state(slot);
    state.max_reuse = task.max_reuse;
    state.min_shifted_run = task.min_shifted_run;
    state.owns_cells = false;
    Request request;
    request.prefix = in_scope(std::move(task.prompt), state.scope, false);
    request.message_starts = std::move(task.message_starts);
    request.can_split = slots_.can_split(slot);
    request.max_chunk = scores_prompt(task.options) ? spare_outputs : INT32_MAX;
    request.prompt_length = request.length();
    request.priority = task.options.priority;
    request.rank = {task.options.arrival, status.task};
    request.sequence = slot;
    if (status.phase == Phase::decode) {
        request.state = Request::State::running;
        request.cached_tokens = request.prompt_length;
    }
    state.request = &planner_->add(std::move(request));
    memory_->on_start(slot);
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
    const int32_t settled = std::max(request.computed, request.prompt_length);
    if (status.phase == Phase::decode || length >= settled) {
        tokens.resize(std::min({request.length(), settled, length}));
    }
    while (request.length() < length) {
        tokens.push_back(slots_.token(request.sequence, request.length()));
    }
}

void SlotScheduler::end(int32_t slot, const Slots::Status & status) {
    SlotState & state = memory_->state(slot);
    if (state.request != nullptr) {
        if (state.request->is_running()) {
            append_new_tokens(*state.request, status);
            memory_->sync(slot);
        }
        memory_->on_end(slot);
        planner_->remove(*std::exchange(state.request, nullptr));
    }
    if (status.task < 0 && memory_->must_clear_on_end(slot)) {
        memory_->clear(slot);
    }
    if (Drafters * drafters = slots_.drafters()) {
        drafters->on_end(slot);
    }
    state.task = -1;
    is_unplanned_[slot] = false;
    memory_->sync(slot);
}

bool SlotScheduler::may_reuse(int32_t slot, const Scope & scope) const {
    return memory_->may_reuse(slot, scope);
}

void SlotScheduler::before_launch(int32_t slot, const Scope & scope) {
    memory_->before_launch(slot);
    if (!may_reuse(slot, scope)) {
        memory_->evict_slot(slot);
    }
}

void SlotScheduler::plan() {
    recomputes_.clear();
    shifting_.clear();
    bool needs_whole_pool = false;
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        SlotBudget budget;
        budget.waits = memory_->state(slot).request != nullptr || is_unplanned_[slot];
        slots_.set_budget(slot, budget);
        needs_whole_pool |= !budget.waits && decodes_by_itself(slot);
    }
    const bool has_step = !planner_->plan().empty();
    if (has_step) {
        limit_outputs();
        keep_one_batch();
    }
    memory_->evict_until_free(needs_whole_pool ? memory_->blocks() : planner_->promised_blocks());
    if (!has_step) {
        return;
    }
    peak_running_ = std::max(peak_running_, static_cast<int64_t>(planner_->running().size()));
    const double now = now_in_seconds();
    step_start_ = now;
    for (const Planner::Grant & grant : planner_->grants()) {
        if (!memory_->state(grant.request->sequence).lost) {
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

// The server cannot batch different kinds of task, nor adapters that it must set for the whole context. This takes the
// requests whose turn it is not out of the step.
void SlotScheduler::keep_one_batch() {
    const std::vector<Planner::Grant> & grants = planner_->grants();
    const int32_t leader = rotation_.next_leader(grants);
    slots_.apply_adapters(leader);
    for (size_t i = grants.size(); i-- > 0;) {
        const int32_t slot = grants[i].request->sequence;
        if (slot == leader || slots_.can_batch_together(leader, slot)) {
            rotation_.on_step(slot);
        } else {
            planner_->revoke(*grants[i].request);
        }
    }
}

// A speech or realtime task takes blocks without a plan, and the pool never evicts while it places tokens.
bool SlotScheduler::decodes_by_itself(int32_t slot) const {
    return memory_->state(slot).task >= 0 && slots_.status(slot).phase > Phase::started;
}

// An answer that recomputes tokens goes on only in the next step, because the server drafts and takes its checkpoint
// for a rollback before the batch is computed. The server does not count a prompt's images against its budget.
void SlotScheduler::grant_budget(Request & request, int32_t tokens, int32_t drafts) {
    const int32_t slot = request.sequence;
    const Slots::Status status = slots_.status(slot);
    const int32_t text_tokens = tokens - request.prefix.input_tokens_at(request.computed);
    SlotBudget budget{false, request.can_split ? text_tokens : INT32_MAX, drafts};
    if (status.phase == Phase::decode) {
        if (const int32_t behind = std::min(status.kv_tokens - request.computed, tokens); behind > 0) {
            recomputes_.push_back({slot, request.computed, behind});
            recomputed_tokens_ += behind;
        }
        budget.waits = tokens < request.uncomputed() || request.computed < status.kv_tokens;
        if (status.will_shift && !budget.waits) {
            shifting_.push_back(slot);
        }
    }
    slots_.set_budget(slot, budget);
}

// A slot is idle if the server has refused to shift it.
void SlotScheduler::after_shift(int32_t slot) {
    if (slots_.status(slot).phase != Phase::decode) {
        return;
    }
    if (Drafters * drafters = slots_.drafters()) {
        drafters->on_shift(slot, slots_.held(slot).tokens);
    }
    try {
        memory_->on_shift(slot);
    } catch (const std::exception & error) {
        slots_.fail(slot, error.what());
        memory_->clear(slot);
    }
}

void SlotScheduler::start_batch() {
    for (const int32_t slot : shifting_) {
        after_shift(slot);
    }
    for (const Recompute & recompute : recomputes_) {
        slots_.add_to_batch(recompute.slot, recompute.first, recompute.count);
    }
}

void SlotScheduler::before_prompt(int32_t slot) {
    if (memory_->state(slot).request != nullptr) {
        memory_->on_prompt(slot);
    }
}

void SlotScheduler::on_token(int32_t slot) {
    latencies_.on_token(slot, now_in_seconds());
}

void SlotScheduler::before_save(int32_t slot) {
    SlotState & state = memory_->state(slot);
    if (state.swapped.empty()) {
        return;
    }
    state.task = INT32_MAX; // The slot poses as busy, so that making room for its KV does not evict that KV.
    planner_->preempt_until_available(memory_->blocks_of(slots_.status(slot).kv_tokens));
    state.task = -1;
    memory_->swap_in(slot);
    if (std::exchange(state.lost, false)) {
        memory_->clear(slot);
    } else {
        memory_->sync(slot);
    }
}

// A file for everyone stays as stock wrote it, unless it might later be taken for one of some adapter.
void SlotScheduler::after_save(int32_t slot, const std::string & file, bool has_adapters) {
    if (const Scope & scope = memory_->state(slot).scope; has_adapters || !(scope == Scope())) {
        add_scope_to_slot_file(file, scope);
    }
}

// A private request's file goes to its salt, and to nobody if it had none. For a file that names no scope, the adapters
// are those that llama-server assumes.
void SlotScheduler::before_restore(int32_t slot, const std::string & file, const std::string & salt) {
    const int64_t blocks = memory_->blocks_of(tokens_in_slot_file(file, slots_.context_size(slot)));
    memory_->evict_slot(slot);
    planner_->preempt_until_available(blocks);
    memory_->evict_until_free(blocks);
    SlotState & state = memory_->state(slot);
    state.origin = SlotState::Origin::restored;
    state.is_from_file = true;
    state.published = {};
    state.scope = scope_in_slot_file(file).value_or(Scope{slots_.adapters(slot), salt, true});
    state.scope.shares |= !state.scope.salt.empty();
    if (Drafters * drafters = slots_.drafters()) {
        drafters->clear(slot);
    }
}

void SlotScheduler::before_erase(int32_t slot) {
    if (Drafters * drafters = slots_.drafters()) {
        drafters->erase(slot, memory_->state(slot).scope.salt);
    }
    memory_->erase(slot);
}

bool SlotScheduler::has_memory_on_demand() const {
    return memory_->cache() != nullptr && on_demand_bytes(slots_).has_value();
}

void SlotScheduler::release_memory() {
    while (memory_->evict_kept_request()) {
    }
    memory_->evict_until_free(memory_->blocks());
    for (const llama_context * context : slots_.contexts()) {
        PagedContext::of(*context)->release_free_memory();
    }
}

void SlotScheduler::save_store() {
    update();
    memory_->save();
}

ServerStats SlotScheduler::stats() const {
    ServerStats stats;
    memory_->add_stats(stats);
    stats.running = static_cast<int64_t>(planner_->running().size());
    stats.peak_running = peak_running_;
    stats.waiting = static_cast<int64_t>(planner_->waiting().size());
    stats.preemptions = planner_->preemptions();
    stats.recomputed_tokens = recomputed_tokens_;
    stats.on_demand_bytes = on_demand_bytes(slots_).value_or(0);
    stats.latencies = latencies_.histograms();
    if (const PagedContext * paged = PagedContext::of(context_)) {
        stats.op_runs = paged->stats().op_runs;
    }
    return stats;
}

} // namespace ggml_paged
