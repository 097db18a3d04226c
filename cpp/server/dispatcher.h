// The entry point of the server's policy. The dispatcher queues llama-server's tasks and gives them slots in order of
// rank, and its SlotScheduler decides what each slot computes in a step.
#pragma once

#include "cpp/common/export.h"
#include "cpp/scheduler/request.h"
#include "cpp/server/idle_timer.h"
#include "cpp/server/log/status_log.h"
#include "cpp/server/slot_scheduler.h"

#include <list>
#include <map>
#include <unordered_map>

namespace ggml_paged {

class GGML_PAGED_CLASS_API Dispatcher {
public:
    // Throws on a bad setup.
    GGML_PAGED_API Dispatcher(Slots & slots, const ServerSetup & setup);

    // The server offers every task here before it handles it. If the result is true, the caller must pass the task to
    // `hold`; otherwise the slots are now ready for the server to handle it. While `is_computing`, a batch is under way
    // and only the queue may change.
    GGML_PAGED_API bool intercepts(const PendingTask & task, bool is_computing);

    // Keeps a task until it can run, or refuses it if the queue is full.
    GGML_PAGED_API void hold(PendingTask task);

    // Launches the tasks that can have slots now, and sets every slot's budget for the next batch.
    GGML_PAGED_API void before_step();

    // These call the SlotScheduler's functions of the same names, and list the request on the server's page.
    GGML_PAGED_API CacheReport before_prompt(int32_t slot);
    GGML_PAGED_API void on_token(int32_t slot);

    // Calls SlotScheduler::after_save for a task that has saved the slot. If that fails, it answers the task and
    // returns false.
    GGML_PAGED_API bool after_save(int32_t slot, const PendingTask & task, bool has_adapters);

    // Answers every client with a 503 and writes the store. This cannot wait for the destructor, because llama-server
    // first waits for its clients to leave, and may be killed meanwhile.
    GGML_PAGED_API void shut_down();

    SlotScheduler & scheduler() { return scheduler_; }
    int32_t held_tasks() const { return static_cast<int32_t>(queue_.size() + slot_actions_.size()); }

    // Returns the slots' figures as of the latest step and the queue's as of now, so it may be called during a batch.
    GGML_PAGED_API ServerStats stats() const;

private:
    template <typename Body>
    void fail_all_on_error(const Body & body);

    bool is_busy(int32_t slot) const { return slots_.status(slot).phase != Slots::Phase::idle; }
    int32_t idle_slots() const;
    bool is_queue_full() const;
    void enqueue(PendingTask task);
    PendingTask dequeue(int id);
    void cancel(int id);
    void prepare_for(const PendingTask & task);
    void prepare_slot_for(const PendingTask & action, int32_t slot);
    void run_slot_actions();
    bool launch_waiting();
    void launch(PendingTask task);
    int32_t choose_slot(const PendingTask & task, const Scope & scope) const;
    void log_status();
    void record_stats();
    ServerStats with_totals(ServerStats stats) const;

    Slots & slots_;
    ServerSetup setup_;
    SlotScheduler scheduler_;

    std::map<Rank, PendingTask> queue_;   // These inference tasks wait for slots.
    std::unordered_map<int, Rank> ranks_; // [task id]
    std::list<PendingTask> slot_actions_; // These saves, restores and erasures wait for their slots to become idle.
    std::unordered_map<int, int32_t>
        queued_tasks_;                    // [request] This counts the tasks of each request that has any queued.
    std::optional<int> arriving_request_; // This is the latest request, unless it was refused.
    bool is_launching_ = false;
    int64_t refused_ = 0;

    ServerStats before_sleep_;
    ServerStats latest_step_;
    StatusLog status_log_;

    std::unique_ptr<IdleTimer> idle_timer_; // This is null unless the pool's GPU memory comes on demand.
};

} // namespace ggml_paged
