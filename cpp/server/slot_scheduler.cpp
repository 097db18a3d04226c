#include "cpp/server/slot_scheduler.h"

#include "cpp/common/stopwatch.h"
#include "cpp/llama/options.h"
#include "cpp/llama/paged_context.h"
#include "cpp/scheduler/planner.h"
#include "cpp/server/counted_memory.h"
#include "cpp/server/indexed_memory.h"

#include <algorithm>

namespace ggml_paged {
namespace {

using Phase = Slots::Phase;

std::unique_ptr<SlotMemory> memory_for(Slots & slots, const ServerSetup & setup) {
    const PagedContext * paged = PagedContext::of(*slots.contexts()[0]);
    CellTables * tables = paged != nullptr ? paged->shareable_tables() : nullptr;
    if (tables != nullptr && setup.only_text && slots.contexts().size() == 1) {
        return std::make_unique<IndexedMemory>(slots, setup, *tables);
    }
    return std::make_unique<CountedMemory>(slots, setup, default_options().block_size);
}

} // namespace

Prefix prefix_in(const Scope & scope, bool is_restored) {
    if (!scope.shares) {
        return {{}, private_scope(), {}, false};
    }
    const std::string name = scope.adapters + (scope.salt.empty() ? "" : "/" + scope.salt);
    return {{}, is_restored ? "restored " + name : name, {}, !is_restored};
}

SlotScheduler::SlotScheduler(Slots & slots, const ServerSetup & setup)
    : slots_(slots), context_(*slots.contexts()[0]), memory_(memory_for(slots, setup)), awaits_parent_(slots.count()) {
    ggml_paged_scheduler_params params;
    ggml_paged_scheduler_defaults(&params, sizeof(params));
    params.batch_tokens = static_cast<int32_t>(llama_n_batch(&context_));
    params.max_sequences = slots.count();
    params.watermark = setup.options.watermark;
    planner_ = std::make_unique<Planner>(*memory_, memory_->blocks(), memory_->block_size(), params);
}

SlotScheduler::~SlotScheduler() = default;

int64_t SlotScheduler::arrival(int32_t priority) const {
    return planner_->arrival(priority);
}

void SlotScheduler::update() {
    llama_synchronize(&context_); // its blocks may be copied next
    if (const int32_t tokens = std::exchange(prefill_tokens_, 0)) {
        memory_->note_token_seconds((now_in_seconds() - prefill_start_) / tokens);
    }
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        update(slot);
    }
}

void SlotScheduler::update(int32_t slot) {
    Seat & seat = memory_->seat(slot);
    if (std::exchange(seat.lost, false)) {
        slots_.fail(slot, "the request was paused, and its KV could not be kept in host memory");
        memory_->clear(slot);
    }
    Slots::Status status = slots_.status(slot);
    if (seat.task >= 0 && seat.task != status.task) {
        end(slot, status);
    }
    if (status.task >= 0 && seat.task < 0) {
        begin(slot, status);
        status = slots_.status(slot);
    }
    if (awaits_parent_[slot] && status.phase != Phase::awaits_parent) {
        enrol(slot, status);
    }
    if (seat.request != nullptr && seat.request->is_running()) {
        follow(*seat.request, status);
    }
    memory_->account(slot);
    if (status.shifts && seat.request != nullptr && seat.request->is_running()) {
        before_shift(slot);
    }
}

void SlotScheduler::begin(int32_t slot, const Slots::Status & status) {
    Seat & seat = memory_->seat(slot);
    const Slots::Order order = slots_.order(slot);
    if (status.held == 0 || status.phase > Phase::seated) {
        memory_->clear(slot); // the launch has dropped its tokens
    } else if (status.phase == Phase::awaits_parent || !may_reuse(slot, order.scope)) {
        memory_->vacate(slot);
    }
    seat.task = status.task;
    seat.parent = order.parent;
    seat.scope = order.scope;
    seat.is_anyones = false;
    awaits_parent_[slot] = true;
}

// An answer that has forked from its parent holds blocks already, so it starts as running.
void SlotScheduler::enrol(int32_t slot, const Slots::Status & status) {
    awaits_parent_[slot] = false;
    Slots::Order order = slots_.order(slot);
    if (order.prompt.empty()) {
        return;
    }
    Seat & seat = memory_->seat(slot);
    Request request;
    request.text = prefix_in(seat.scope, false);
    request.text.tokens = std::move(order.prompt);
    request.prompt_length = request.length();
    request.priority = order.options.priority;
    request.rank = {order.options.arrival, status.task};
    request.sequence = slot;
    if (status.phase == Phase::generating) {
        request.state = Request::State::running;
        request.cached_tokens = request.prompt_length;
    }
    seat.request = &planner_->add(std::move(request));
    memory_->on_seated(slot);
}

// After a shift only the number of tokens is right, and only that is used.
void SlotScheduler::follow(Request & request, const Slots::Status & status) {
    std::vector<int32_t> & tokens = request.text.tokens;
    const int32_t length = status.held + status.pending;
    if (status.phase == Phase::generating && length < request.length()) {
        tokens.resize(length);
    }
    while (request.length() < length) {
        tokens.push_back(slots_.token(request.sequence, request.length()));
    }
}

void SlotScheduler::end(int32_t slot, const Slots::Status & status) {
    Seat & seat = memory_->seat(slot);
    if (seat.request != nullptr) {
        if (seat.request->is_running()) {
            follow(*seat.request, status);
            memory_->account(slot);
        }
        memory_->on_end(slot);
        planner_->remove(*std::exchange(seat.request, nullptr));
    }
    if (status.task < 0 && memory_->leaves_no_trace(slot)) {
        memory_->clear(slot);
    }
    seat.task = -1;
    awaits_parent_[slot] = false;
    memory_->account(slot);
}

// A shift moves cells for all who share them. Parked and brought back, they are the slot's own, and in counted room.
void SlotScheduler::before_shift(int32_t slot) {
    Seat & seat = memory_->seat(slot);
    if (std::exchange(seat.origin, Seat::Origin::moved) != Seat::Origin::moved &&
        !memory_->counts_shared_cells_apart()) {
        planner_->pause(*seat.request);
    }
}

bool SlotScheduler::may_reuse(int32_t slot, const Scope & scope) const {
    return memory_->may_reuse(slot, scope);
}

void SlotScheduler::prepare(int32_t slot, const Scope & scope) {
    if (memory_->seat(slot).is_anyones) {
        memory_->adopt(slot, scope);
    }
    if (!may_reuse(slot, scope)) {
        memory_->vacate(slot);
    }
}

// The server batches only slots of one kind, with the same adapters. The first in rank decides which.
void SlotScheduler::plan() {
    catch_ups_.clear();
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        SlotBudget turn;
        turn.waits = memory_->seat(slot).request != nullptr || awaits_parent_[slot];
        slots_.set_budget(slot, turn);
    }
    const std::vector<Planner::Grant> & grants = planner_->plan();
    memory_->make_room(planner_->promised_blocks());
    if (grants.empty()) {
        return;
    }
    planner_->count_step();
    peak_running_ = std::max(peak_running_, static_cast<int64_t>(planner_->running().size()));
    prefill_start_ = now_in_seconds();
    const int32_t leader = grants[0].request->sequence;
    for (const Planner::Grant & grant : grants) {
        const int32_t slot = grant.request->sequence;
        if (!memory_->seat(slot).lost && (slot == leader || slots_.batch_together(leader, slot))) {
            grant_budget(*grant.request, grant.tokens, grant.drafts);
            prefill_tokens_ += planner_->is_prefilling() ? grant.tokens : 0;
        }
    }
}

void SlotScheduler::grant_budget(Request & request, int32_t tokens, int32_t drafts) {
    const int32_t slot = request.sequence;
    const Slots::Status status = slots_.status(slot);
    SlotBudget turn{false, slots_.can_split(slot) ? tokens : INT32_MAX, drafts};
    if (status.phase == Phase::generating) {
        if (const int32_t behind = std::min(status.held - request.computed, tokens); behind > 0) {
            catch_ups_.push_back({slot, request.computed, behind});
            recomputed_tokens_ += behind;
        }
        turn.waits = tokens < request.uncomputed();
    }
    slots_.set_budget(slot, turn);
}

void SlotScheduler::add_to_batch() {
    for (const CatchUp & catch_up : catch_ups_) {
        slots_.add_to_batch(catch_up.slot, catch_up.first, catch_up.count);
    }
}

void SlotScheduler::before_prompt(int32_t slot) {
    if (memory_->seat(slot).request != nullptr) {
        memory_->on_prompt(slot);
    }
}

void SlotScheduler::before_save(int32_t slot) {
    Seat & seat = memory_->seat(slot);
    if (seat.parked.empty()) {
        return;
    }
    seat.task = INT32_MAX; // not to be dropped for the room that it needs
    planner_->free_up(memory_->blocks_of(slots_.status(slot).held));
    seat.task = -1;
    memory_->unpark(slot);
    std::exchange(seat.lost, false) ? memory_->clear(slot) : memory_->account(slot);
}

void SlotScheduler::before_restore(int32_t slot, int32_t tokens) {
    memory_->vacate(slot);
    planner_->free_up(memory_->blocks_of(tokens));
    memory_->make_room(memory_->blocks_of(tokens));
    memory_->seat(slot).origin = Seat::Origin::restored;
    memory_->seat(slot).is_anyones = true;
    memory_->seat(slot).scope = {memory_->seat(slot).scope.adapters, "", true};
}

void SlotScheduler::before_erase(int32_t slot) {
    memory_->erase(slot);
}

void SlotScheduler::save() {
    update();
    memory_->save();
}

ServerStats SlotScheduler::stats() const {
    ServerStats stats;
    memory_->describe(stats);
    stats.running = static_cast<int64_t>(planner_->running().size());
    stats.peak_running = peak_running_;
    stats.waiting = static_cast<int64_t>(planner_->waiting().size());
    stats.preemptions = planner_->preemptions();
    stats.recomputed_tokens = recomputed_tokens_;
    if (const PagedContext * paged = PagedContext::of(context_)) {
        stats.op_runs = paged->stats().op_runs;
    }
    return stats;
}

} // namespace ggml_paged
