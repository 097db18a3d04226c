// The hooks of llama-server's server-context.cpp, and the queue of tasks that have no slot yet.
#pragma once

#include "cpp/scheduler/request.h"
#include "ggml-paged-requests.h"
#include "ggml-paged-slots.h"

#include <fstream>
#include <list>
#include <unordered_map>

namespace ggml_paged::hooks {

template <typename Response>
void add_retry_after(Response & response) {
    if (response.status == 503 && is_enabled()) {
        response.headers["Retry-After"] = "1";
    }
}

// A slot's file starts with a magic number, a version and the length of its list of tokens.
inline int32_t most_tokens_in(const std::string & path, int32_t limit) {
    uint32_t header[3] = {};
    std::ifstream(path, std::ios::binary).read(reinterpret_cast<char *>(header), sizeof(header));
    return header[0] == LLAMA_STATE_SEQ_MAGIC ? static_cast<int32_t>(std::min<int64_t>(header[2], limit)) : 0;
}

template <typename Impl>
class Server {
public:
    // False, with the cause logged, if the server cannot start.
    static bool start(Impl & impl) {
        try {
            impl.paged = is_enabled() ? std::make_unique<Server>(impl) : nullptr;
            return true;
        } catch (const std::exception & error) {
            LOG_ERR("ggml-paged: %s\n", error.what());
            return false;
        }
    }

    explicit Server(Impl & impl)
        : impl_(impl), slots_(impl), scheduler_(slots_, slots_.setup()), earlier_(impl.metrics.paged) {
        take_stats();
    }

    // The server computes no more, but waits for its clients to leave, and may be killed before it unloads the model.
    void stop() {
        const auto refuse = [&](const server_task & task) {
            impl_.send_error(task, "the server is shutting down", ERROR_TYPE_UNAVAILABLE);
        };
        std::for_each(slot_actions_.begin(), slot_actions_.end(), refuse);
        for (const auto & [rank, task] : queue_) {
            refuse(task);
        }
        for (const server_slot & slot : impl_.slots) {
            if (slot.is_processing()) {
                refuse(*slot.task);
            }
        }
        guarded([&] { scheduler_.save(); });
    }

    // True if the task is now ours. While the server yields, a batch is computing and only the queue may change.
    bool takes(server_task & task, bool is_yielding) {
        if (launching_) {
            return false;
        }
        if (task.need_sampling() || task.need_logits() || task.need_embd()) {
            enqueue(std::move(task));
            return true;
        }
        if (is_yielding) {
            return false;
        }
        // The server would wake just one deferred task whenever any slot ends, and could leave the others for ever.
        if (is_slot_action(task) && slot_of(task).is_processing()) {
            slot_actions_.push_back(std::move(task));
            return true;
        }
        guarded([&] { precede(task); });
        return false;
    }

    void before_step() {
        guarded([&] {
            run_slot_actions();
            scheduler_.update();
            if (launch_waiting()) {
                scheduler_.update();
            }
            scheduler_.plan();
            take_stats();
        });
    }

    void start_batch() { scheduler_.add_to_batch(); }
    void before_prompt(const server_slot & slot) { scheduler_.before_prompt(slot.id); }

    // Stock holds back text that may start a stop string, and drops it from a stream that ends at a limit. Ending the
    // answer before the server looks for such text makes it send all.
    void before_text(server_slot & slot, bool & is_unfinished) const {
        const bool is_full = !impl_.params_base.ctx_shift && slot.prompt.n_tokens() + 1 >= slot.n_ctx;
        if (slot.task->params.stream && !slot.task->params.antiprompt.empty() && (is_full || !slot.has_budget())) {
            slot.stop = STOP_TYPE_LIMIT;
            slot.has_next_token = false;
            if (std::exchange(is_unfinished, false)) {
                by_version::drop_unfinished_character(slot);
            }
        }
    }

    void report(server_task_result_metrics & result) const {
        ServerStats stats = with_the_servers_counts(stats_);
        stats.waiting += static_cast<int64_t>(queue_.size());
        result.n_tasks_deferred += static_cast<int>(queue_.size() + slot_actions_.size());
        result.paged = as_metrics(stats);
    }

private:
    // As the server treats a failure of its own.
    template <typename Body>
    void guarded(const Body & body) {
        try {
            body();
        } catch (const std::exception & error) {
            impl_.abort_all_slots(std::string("ggml-paged: ") + error.what());
        }
    }

    void take_stats() {
        if (impl_.params_base.endpoint_metrics) {
            stats_ = scheduler_.stats();
            impl_.metrics.paged = with_the_servers_counts(stats_); // The server reports these while it sleeps.
        }
    }

    ServerStats with_the_servers_counts(ServerStats stats) const {
        stats.refused = refused_;
        stats.prefilled_tokens = static_cast<int64_t>(impl_.metrics.prompt.count);
        stats.cached_tokens = static_cast<int64_t>(impl_.metrics.n_prompt_cached);
        add_earlier(stats, earlier_);
        return stats;
    }

    size_t idle_slots() const {
        return std::count_if(impl_.slots.begin(), impl_.slots.end(),
                             [](const server_slot & slot) { return !slot.is_processing(); });
    }

    // A request of several prompts is taken or refused at its first.
    void enqueue(server_task && task) {
        const int32_t limit = impl_.params_base.paged.queue;
        if (task.index == 0 && queue_.size() >= static_cast<size_t>(limit) && queue_.size() >= limit + idle_slots()) {
            ++refused_;
            impl_.send_error(task,
                             string_format("every slot is busy and the queue is full, at %d requests: try again "
                                           "later, or raise --kv-queue",
                                           limit),
                             ERROR_TYPE_UNAVAILABLE);
            return;
        }
        const Rank rank = {scheduler_.arrival(task.params.paged.priority), task.id};
        const auto settle = [&](server_task & each) {
            each.params.paged.arrival = rank.arrival;
            each.params.cache_prompt &= !impl_.params_base.paged.requires_salt || !each.params.paged.salt.empty();
            each.params.n_cache_reuse = exact_ ? 0 : each.params.n_cache_reuse;
        };
        settle(task);
        std::for_each(task.child_tasks.begin(), task.child_tasks.end(), settle);
        ranks_[task.id] = rank;
        queue_.emplace(rank, std::move(task));
    }

    server_task dequeue(int id) {
        server_task task = std::move(queue_.extract(ranks_.at(id)).mapped());
        ranks_.erase(id);
        return task;
    }

    static bool is_slot_action(const server_task & task) {
        return task.type == SERVER_TASK_TYPE_SLOT_SAVE || task.type == SERVER_TASK_TYPE_SLOT_RESTORE ||
               task.type == SERVER_TASK_TYPE_SLOT_ERASE;
    }

    const server_slot & slot_of(const server_task & action) const {
        return *impl_.get_slot_by_id(action.slot_action.id_slot);
    }

    // Those whose slot has become idle, before a waiting request can take it.
    void run_slot_actions() {
        for (server_task & action : std::exchange(slot_actions_, {})) {
            impl_.process_single_task(std::move(action), false);
        }
    }

    // What must happen before the server handles the task.
    void precede(const server_task & task) {
        if (task.type == SERVER_TASK_TYPE_CANCEL) {
            slot_actions_.remove_if([&](const server_task & action) { return action.id == task.id_target; });
            if (ranks_.count(task.id_target) > 0) {
                dequeue(task.id_target);
            }
        } else if (task.type == SERVER_TASK_TYPE_METRICS) {
            scheduler_.update();
            take_stats();
        } else if (is_slot_action(task)) {
            const server_slot & slot = slot_of(task);
            scheduler_.update();
            if (task.type == SERVER_TASK_TYPE_SLOT_RESTORE) {
                scheduler_.before_restore(slot.id, most_tokens_in(task.slot_action.filepath, slot.n_ctx));
            } else if (task.type == SERVER_TASK_TYPE_SLOT_SAVE) {
                scheduler_.before_save(slot.id);
            } else {
                scheduler_.before_erase(slot.id);
            }
        } else if (task.type != SERVER_TASK_TYPE_NEXT_RESPONSE) {
            scheduler_.update(); // it may take a slot by itself
        }
    }

    // In order of rank. One that needs several slots holds back those behind it, or they could starve it.
    bool launch_waiting() {
        bool launched = false;
        size_t idle = queue_.empty() ? 0 : idle_slots();
        for (auto entry = queue_.begin(); entry != queue_.end() && idle > 0;) {
            const server_task & next = (entry++)->second;
            if (next.id_slot != -1 && impl_.get_slot_by_id(next.id_slot)->is_processing()) {
                continue;
            }
            if (idle < std::min(1 + next.child_tasks.size(), impl_.slots.size())) {
                break;
            }
            launch(dequeue(next.id));
            launched = true;
            idle = idle_slots();
        }
        return launched;
    }

    // A task that cannot be launched fails alone.
    void launch(server_task task) {
        const int id = task.id;
        try {
            const Scope scope = slots_.scope_of(task);
            task.id_slot = task.id_slot != -1 ? impl_.get_slot_by_id(task.id_slot)->id : choose_slot(task, scope);
            scheduler_.prepare(task.id_slot, scope);
            launching_ = true;
            impl_.process_single_task(std::move(task), false);
        } catch (const std::exception & error) {
            impl_.send_error(id, std::string("ggml-paged: ") + error.what());
        }
        launching_ = false;
    }

    // As stock does: the most similar, else an empty one, else the least recently used. But the slot that a request
    // gets must tell it nothing of another scope's prompts.
    int choose_slot(const server_task & task, const Scope & scope) const {
        const float threshold = impl_.params_base.slot_prompt_similarity;
        int best = -1;
        std::tuple<size_t, bool, int64_t> best_merit;
        for (const server_slot & slot : impl_.slots) {
            if (slot.is_processing()) {
                continue;
            }
            const bool compares = threshold != 0 && scheduler_.may_reuse(slot.id, scope);
            const size_t common = compares ? slot.prompt.tokens.get_common_prefix(task.tokens) : 0;
            const bool is_similar = static_cast<float>(common) > threshold * static_cast<float>(task.n_tokens());
            const std::tuple merit(is_similar ? common : 0, slot.prompt.tokens.empty(), -slot.t_last_used);
            if (best < 0 || merit > best_merit) {
                best = slot.id;
                best_merit = merit;
            }
        }
        return best;
    }

    Impl & impl_;
    ServerSlots<Impl> slots_;
    SlotScheduler scheduler_;
    ServerStats earlier_; // as of when the server last went to sleep
    std::map<Rank, server_task> queue_;
    std::unordered_map<int, Rank> ranks_; // by task
    std::list<server_task> slot_actions_; // saves, restores and erasures that wait for their slots
    bool exact_ = default_params().exact;
    bool launching_ = false;
    int64_t refused_ = 0;
    ServerStats stats_; // as of the latest step, so that they can be read during one
};

} // namespace ggml_paged::hooks
