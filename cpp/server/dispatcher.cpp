#include "cpp/server/dispatcher.h"

#include "cpp/common/stopwatch.h"
#include "cpp/server/memory/own_prefix.h"

#include <algorithm>
#include <tuple>

namespace ggml_paged {
namespace {

// The calls of an agent or a batch job follow each other sooner than this, and so find their KV still on the GPU.
constexpr std::chrono::seconds idle_before_release{2};

// A request for more answers than there are idle slots waits this many steps, so that they may share one prefill.
constexpr int64_t steps_before_dividing = 32;

// Under --cache-reuse, a prompt may give up this many of a slot's tokens for each token that the slot saves it.
constexpr int64_t tokens_lost_per_token_saved = 4;

std::string message_of(const std::exception & error) {
    return std::string("ggml-paged: ") + error.what();
}

} // namespace

Dispatcher::Dispatcher(Slots & slots, const ServerSetup & setup)
    : slots_(slots), setup_(setup), scheduler_(slots, setup_), before_sleep_(*setup.stats),
      status_log_(setup.status_seconds, with_totals({})) {
    if (scheduler_.has_memory_on_demand()) {
        idle_timer_ = std::make_unique<IdleTimer>(idle_before_release, setup.wake);
    }
    record_stats();
}

// Runs `body`, and fails every slot's task if it throws, as llama-server does for its own errors between batches.
template <typename Body>
void Dispatcher::fail_all_on_error(const Body & body) {
    try {
        body();
    } catch (const std::exception & error) {
        for (int32_t slot = 0; slot < setup_.slots; ++slot) {
            slots_.fail(slot, message_of(error));
        }
    }
}

bool Dispatcher::intercepts(const PendingTask & task, bool is_computing) {
    if (is_launching_) {
        return false;
    }
    if (task.kind == PendingTask::Kind::inference) {
        return true;
    }
    if (is_computing) {
        return false;
    }
    // The server would defer the action, but it wakes only one deferred task when a slot ends, so the action could
    // wait for ever.
    if (task.is_slot_action() && task.slot && is_busy(*task.slot)) {
        return true;
    }
    fail_all_on_error([&] { prepare_for(task); });
    return false;
}

// A request's tasks arrive one after another, and are all accepted or all refused.
void Dispatcher::hold(PendingTask task) {
    if (task.is_slot_action()) {
        slot_actions_.push_back(std::move(task));
        return;
    }
    if (task.is_first_prompt) {
        arriving_request_ = is_queue_full() ? std::nullopt : std::optional(task.id);
        refused_ += arriving_request_ ? 0 : 1;
    }
    if (!arriving_request_) {
        slots_.refuse(task.id,
                      "every slot is busy and the queue is full, at " + std::to_string(setup_.options.queue) +
                          " requests: try again later, or raise --kv-queue",
                      true);
        return;
    }
    task.request = *arriving_request_;
    task.options.arrival = scheduler_.arrival(task.options.priority);
    task.options.received = now_in_seconds();
    task.allows_sharing = scheduler_.shares() && (!setup_.options.requires_salt || !task.options.salt.empty());
    task.allows_cache_reuse = !setup_.exact; // It would give a prompt KV that was computed at other positions.
    enqueue(std::move(task));
}

void Dispatcher::before_step() {
    fail_all_on_error([&] {
        run_slot_actions();
        scheduler_.update();
        if (launch_waiting()) {
            scheduler_.update();
        }
        scheduler_.plan();
        if (idle_timer_ && idle_timer_->has_expired(idle_slots() == setup_.slots)) {
            scheduler_.release_memory();
        }
        record_stats();
        log_status();
    });
}

// Under --no-slots, the server tells nothing of single requests.
CacheReport Dispatcher::before_prompt(int32_t slot) {
    const CacheReport report = scheduler_.before_prompt(slot);
    if (setup_.activity != nullptr && setup_.reports_slots && report.matched >= 0) {
        const SlotTask task = slots_.task(slot);
        const bool is_secret = !task.scope.shares || !task.scope.salt.empty();
        setup_.activity->on_prompt(
            {slots_.status(slot).task, is_secret, task.prompt.length(), report, task.options.received});
    }
    return report;
}

void Dispatcher::on_token(int32_t slot) {
    scheduler_.on_token(slot);
    if (setup_.activity != nullptr) {
        setup_.activity->on_token(slots_.status(slot).task, now_in_seconds());
    }
}

bool Dispatcher::after_save(int32_t slot, const PendingTask & task, bool has_adapters) {
    try {
        scheduler_.after_save(slot, task.file, has_adapters);
        return true;
    } catch (const std::exception & error) {
        slots_.refuse(task.id, error.what(), false);
        return false;
    }
}

void Dispatcher::shut_down() {
    const auto refuse = [&](int task) { slots_.refuse(task, "the server is shutting down", true); };
    for (const PendingTask & action : slot_actions_) {
        refuse(action.id);
    }
    for (const auto & [rank, task] : queue_) {
        refuse(task.id);
    }
    for (int32_t slot = 0; slot < setup_.slots; ++slot) {
        if (is_busy(slot)) {
            refuse(slots_.status(slot).task);
        }
    }
    fail_all_on_error([&] { scheduler_.save_store(); });
}

int32_t Dispatcher::idle_slots() const {
    int32_t idle = 0;
    for (int32_t slot = 0; slot < setup_.slots; ++slot) {
        idle += is_busy(slot) ? 0 : 1;
    }
    return idle;
}

// Requests that will get an idle slot in the next step do not count against the limit.
bool Dispatcher::is_queue_full() const {
    const int64_t over_limit = static_cast<int64_t>(queued_tasks_.size()) - setup_.options.queue;
    return over_limit >= 0 && over_limit >= idle_slots();
}

void Dispatcher::enqueue(PendingTask task) {
    ++queued_tasks_[task.request];
    const Rank rank = {task.options.arrival, task.id};
    ranks_[task.id] = rank;
    queue_.emplace(rank, std::move(task));
}

PendingTask Dispatcher::dequeue(int id) {
    PendingTask task = std::move(queue_.extract(ranks_.at(id)).mapped());
    ranks_.erase(id);
    if (--queued_tasks_.at(task.request) == 0) {
        queued_tasks_.erase(task.request);
    }
    return task;
}

void Dispatcher::cancel(int id) {
    slot_actions_.remove_if([&](const PendingTask & action) { return action.id == id; });
    if (ranks_.count(id) > 0) {
        dequeue(id);
    }
}

void Dispatcher::prepare_for(const PendingTask & task) {
    if (task.kind == PendingTask::Kind::cancel) {
        cancel(task.cancelled_id);
    } else if (task.kind != PendingTask::Kind::next_step) {
        scheduler_.update(); // A task of a kind that we do not know may take a slot by itself.
        if (task.kind == PendingTask::Kind::metrics) {
            record_stats();
        } else if (task.is_slot_action() && task.slot) {
            prepare_slot_for(task, *task.slot);
        }
    }
}

void Dispatcher::prepare_slot_for(const PendingTask & action, int32_t slot) {
    if (action.kind == PendingTask::Kind::restore_slot) {
        scheduler_.before_restore(slot, action.file, slots_.scope(action));
    } else if (action.kind == PendingTask::Kind::save_slot) {
        scheduler_.before_save(slot);
    } else {
        scheduler_.before_erase(slot);
    }
}

// Held saves, restores and erasures run before a waiting request can take their slots. An action whose slot is still
// busy is held again.
void Dispatcher::run_slot_actions() {
    for (const PendingTask & action : std::exchange(slot_actions_, {})) {
        slots_.run(action);
    }
}

// Tasks are launched in order of rank, and no slot stays idle for a task that cannot start. A task that needs more
// slots than are idle could then wait for ever, so in time it is divided, and starts as many answers as there are slots
// for.
bool Dispatcher::launch_waiting() {
    bool launched = false;
    int32_t idle = queue_.empty() ? 0 : idle_slots();
    for (auto entry = queue_.begin(); entry != queue_.end() && idle > 0;) {
        const PendingTask & next = (entry++)->second;
        const bool fits = idle >= std::min(next.slots_needed, setup_.slots);
        const bool has_waited =
            scheduler_.arrival(next.options.priority) - next.options.arrival >= steps_before_dividing;
        if ((next.slot && is_busy(*next.slot)) || !(fits || (next.is_divisible && has_waited))) {
            continue;
        }
        PendingTask task = dequeue(next.id);
        if (!fits) {
            enqueue(slots_.divide(task, idle));
        }
        launch(std::move(task));
        launched = true;
        idle = idle_slots();
    }
    return launched;
}

// A task that cannot be launched fails alone.
void Dispatcher::launch(PendingTask task) {
    try {
        Scope scope = slots_.scope(task);
        scope.shares = scope.shares && task.allows_sharing;
        const int32_t slot = task.slot ? *task.slot : choose_slot(task, scope);
        task.slot = slot;
        scheduler_.before_launch(slot, scope);
        is_launching_ = true;
        slots_.run(task);
    } catch (const std::exception & error) {
        slots_.refuse(task.id, message_of(error), false);
    }
    is_launching_ = false;
}

// As stock does, this prefers the slot with the most similar prompt, then an empty slot, then the least recently used.
// Prompts of other scopes are not compared, because the choice would tell the client something about them.
//
// Under --cache-reuse, the tokens that can be shifted into place count as similar too. The index cannot shift, so a
// chat needs to keep its slot. A slot that saves little beside the index, for all that it would lose past the common
// prefix, is taken to be another chat's, and comes after the empty slots.
int32_t Dispatcher::choose_slot(const PendingTask & task, const Scope & scope) const {
    const float threshold = setup_.slot_similarity;
    const int32_t min_run = task.allows_cache_reuse ? task.min_shifted_run : 0;
    std::optional<int32_t> indexed;
    int32_t best = -1;
    std::tuple<int32_t, bool, int32_t, int64_t> best_score;
    for (int32_t slot = 0; slot < setup_.slots; ++slot) {
        const Slots::Status status = slots_.status(slot);
        if (status.phase != Slots::Phase::idle) {
            continue;
        }
        const bool compares = threshold != 0 && scheduler_.may_reuse(slot, scope);
        int32_t reused = compares ? slots_.common_prefix(slot, task) : 0;
        bool is_worth_taking = true;
        if (compares && min_run > 0 && scheduler_.can_shift(slot, task.prompt)) {
            if (!indexed) {
                indexed = scheduler_.indexed_tokens(slot, task.prompt);
            }
            const int32_t shifted = tokens_after_shifting(slots_.held(slot).tokens, task.prompt, reused, min_run);
            is_worth_taking =
                std::max(shifted - *indexed, 0) * tokens_lost_per_token_saved >= status.kv_tokens - reused;
            reused = is_worth_taking ? shifted : reused;
        }
        const bool is_similar = static_cast<float>(reused) > threshold * static_cast<float>(task.prompt_tokens);
        const int32_t similar = is_similar ? reused : 0;
        const std::tuple score(is_worth_taking ? similar : 0, status.kv_tokens == 0, similar, -status.last_used);
        if (best < 0 || score > best_score) {
            best = slot;
            best_score = score;
        }
    }
    return best;
}

void Dispatcher::log_status() {
    if (setup_.log && status_log_.is_due(now_in_seconds(), idle_slots() < setup_.slots)) {
        latest_step_ = scheduler_.stats();
        setup_.log(status_log_.line(stats()));
    }
}

void Dispatcher::record_stats() {
    if (setup_.reports_metrics) {
        latest_step_ = scheduler_.stats();
        *setup_.stats = with_totals(latest_step_);
    }
    if (setup_.activity != nullptr) {
        setup_.activity->on_step(stats());
    }
}

ServerStats Dispatcher::with_totals(ServerStats stats) const {
    const Slots::PromptCounts counts = slots_.prompt_counts();
    stats.refused = refused_;
    stats.prefilled_tokens = counts.prefilled_tokens;
    stats.cached_tokens = counts.cached_tokens;
    add_earlier(stats, before_sleep_);
    return stats;
}

ServerStats Dispatcher::stats() const {
    ServerStats stats = with_totals(latest_step_);
    stats.waiting += static_cast<int64_t>(queue_.size());
    return stats;
}

} // namespace ggml_paged
