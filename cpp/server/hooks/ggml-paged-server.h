// The hooks of llama-server's server-context.cpp. They translate the server's types for the Dispatcher.
#pragma once

#include "cpp/llama/options.h"
#include "cpp/server/dispatcher.h"
#include "cpp/server/drafts/default_drafter.h"
#include "cpp/server/echo/echo.h"
#include "ggml-paged-requests.h"
#include "ggml-paged-slots.h"

namespace ggml_paged::hooks {

template <typename Impl>
class Server {
public:
    // Returns false, and logs the cause, if the server cannot start.
    static bool start(Impl & impl) {
        try {
            if (default_options().enabled) {
                impl.paged = std::make_unique<Server>(impl);
                take_over_signals();
            }
            return true;
        } catch (const std::exception & error) {
            LOG_ERR("ggml-paged: %s\n", error.what());
            return false;
        }
    }

    // A sleeping server has no Server, and has written its store already.
    static void stop(Impl & impl) {
        after_main_loop([&] {
            if (impl.paged) {
                impl.paged->dispatcher_.shut_down();
            }
        });
    }

    explicit Server(Impl & impl)
        : impl_(impl), slots_(impl), dispatcher_(slots_, slots_.setup()),
          drafter_(dispatcher_.scheduler().drafts(), impl.slots, impl.spec, impl.ctx_tgt_seq_rm_type) {}

    void before_step() {
        dispatcher_.before_step();
        drafter_.before_step();
    }

    void start_batch() { dispatcher_.scheduler().start_batch(); }

    void before_prompt(server_slot & slot) {
        by_version::cache_report_of(slot, by_version::best) = dispatcher_.before_prompt(slot.id);
    }

    // Returns true if the task has been moved into the dispatcher.
    bool takes(server_task & original, bool is_yielding) {
        PendingTask task = task_of(original);
        // The server wraps a slot id that is past the last slot.
        task.slot = task.slot ? std::optional(impl_.get_slot_by_id(*task.slot)->id) : std::nullopt;
        if (!dispatcher_.intercepts(task, is_yielding)) {
            return false;
        }
        task.original = std::make_shared<server_task>(std::move(original));
        dispatcher_.hold(std::move(task));
        return true;
    }

    bool after_save(const server_slot & slot, const server_task & task) {
        return dispatcher_.after_save(slot.id, task_of(task), !impl_.params_base.lora_adapters.empty());
    }

    void before_decode() {
        for_each_scored_row(impl_.batch, impl_.slots, is_prefill,
                            [&](const server_slot &, size_t, int32_t row) { impl_.batch.set_output(row, true); });
    }

    // The batch's `rows` from `first_row` on have just been computed.
    void after_decode(int32_t first_row, int32_t rows) {
        for_each_scored_row(impl_.batch, impl_.slots, is_prefill,
                            [&](const server_slot & slot, size_t index, int32_t row) {
                                if (row >= first_row && row < first_row + rows) {
                                    slot.task->params.paged.echo->score(index, slot.task->tokens[index], *impl_.ctx_tgt,
                                                                        row - first_row);
                                }
                            });
    }

    void on_token(server_slot & slot, bool & has_incomplete_utf8) {
        dispatcher_.on_token(slot.id);
        send_all_text_at_a_limit(slot, has_incomplete_utf8);
    }

    void report(server_task_result_metrics & result) const {
        result.n_tasks_deferred += dispatcher_.held_tasks();
        result.paged = as_metrics(dispatcher_.stats());
    }

private:
    static bool is_prefill(const server_slot & slot) {
        return slot.state == SLOT_STATE_PROCESSING_PROMPT || slot.state == SLOT_STATE_DONE_PROMPT;
    }

    // Stock holds back text that may start a stop string, and loses it if the stream ends at a token limit. Marking the
    // answer as ended before the server looks for such text makes the server send all of it.
    void send_all_text_at_a_limit(server_slot & slot, bool & has_incomplete_utf8) const {
        const bool is_full = !impl_.params_base.ctx_shift && slot.prompt.n_tokens() + 1 >= slot.n_ctx;
        if (slot.task->params.stream && !slot.task->params.antiprompt.empty() &&
            (is_full || !by_version::has_budget(slot, impl_.params_base))) {
            slot.stop = STOP_TYPE_LIMIT;
            slot.has_next_token = false;
            if (std::exchange(has_incomplete_utf8, false)) {
                by_version::drop_incomplete_utf8(slot);
            }
        }
    }

    Impl & impl_;
    ServerSlots<Impl> slots_;
    Dispatcher dispatcher_;
    DefaultDrafter drafter_;
};

} // namespace ggml_paged::hooks
