#include "cpp/attention/cpu/runner.h"

#include "cpp/attention/reference.h"

#include <algorithm>

namespace ggml_paged {

TaskRunner::TaskRunner(const Shape & shape, const char * kernel)
    : shape_(shape), kernel_(choose_kernel(kernel, shape_)), kernel_floats_(kernel_.scratch_floats(shape_)),
      thread_floats_(kernel_floats_ +
                     state_floats(shape_) * std::max(most_rows(shape_), prefill_task_rows * shape_.kv_heads)) {
    scratch_.reserve(thread_floats_ * shape_.threads);
    set(Batch{});
}

void TaskRunner::set(const Batch & batch) {
    spare_layout_.build(shape_, batch);
    const size_t groups = spare_layout_.partial_states() * shape_.kv_heads;
    partial_states_.reserve(groups * group_floats());
    if (states_done_.size() < groups) {
        states_done_ = std::vector<std::atomic<int32_t>>(groups);
    }
    std::swap(layout_, spare_layout_);
}

void TaskRunner::run(const Operands & operands, int32_t thread, int32_t threads) noexcept {
    threads = std::min(threads, shape_.threads);
    if (thread >= threads) {
        return;
    }
    if (kernel_.run == nullptr) {
        reference_attention(shape_, operands, layout_.sequences(), thread, threads);
        return;
    }

    float * scratch = scratch_.data() + thread * thread_floats_;

    // Each thread starts on the task with its own number. The count of finished tasks then tells it which task to take
    // next.
    const std::vector<Layout::Work> & work = layout_.work();
    for (size_t next = thread; next < work.size();) {
        run_work(operands, work[next], scratch);
        const size_t done_before = tasks_done_.fetch_add(1, std::memory_order_relaxed);
        if (done_before + 1 == work.size()) {
            tasks_done_.store(0, std::memory_order_relaxed);
        }
        next = threads + done_before;
    }
}

void TaskRunner::run_work(const Operands & operands, const Layout::Work & work, float * scratch) noexcept {
    const Task & task = work.task;
    float * states = scratch + kernel_floats_;
    kernel_.run(shape_, operands, task, scratch, states);
    for (int32_t kv_head = task.head_begin; kv_head < task.head_end; ++kv_head) {
        for (int32_t i = 0; i < task.query_count; ++i, states += group_floats()) {
            add_state(operands, task.queries[i], kv_head, layout_.state_index(work, task.queries[i]), states);
        }
    }
}

// Records the query's state number `index` for one KV head. If no other state is missing, merges them all and writes
// the result.
void TaskRunner::add_state(const Operands & operands, const Query & query, int32_t kv_head, int32_t index,
                           const float * states) noexcept {
    const auto [first, count] = layout_.states_of(query);
    if (count > 1) {
        float * partial =
            partial_states_.data() + (first * shape_.kv_heads + static_cast<size_t>(kv_head) * count) * group_floats();
        std::copy_n(states, group_floats(), partial + index * group_floats());
        std::atomic<int32_t> & done = states_done_[first * shape_.kv_heads + kv_head];
        if (done.fetch_add(1, std::memory_order_acq_rel) + 1 < count) {
            return;
        }
        done.store(0, std::memory_order_relaxed);
        for (int32_t next = 1; shape_.exact && next < count; ++next) {
            kernel_.merge_states(shape_, partial, partial + next * group_floats());
        }
        states = partial;
    }
    write_result(shape_, operands, query, kv_head, states, shape_.exact ? 1 : count);
}

} // namespace ggml_paged
