#include "cpp/attention/cpu_plan.h"

#include "cpp/attention/kernels.h"
#include "cpp/attention/reference.h"
#include "cpp/attention/state.h"
#include "cpp/common/arithmetic.h"

#include <algorithm>

namespace ggml_paged {

void CpuPlan::Buffer::reserve(size_t floats) {
    if (floats > floats_) {
        lines_.reset(new Line[ceil_div<size_t>(floats, line_floats)]);
        floats_ = floats;
    }
}

CpuPlan::CpuPlan(const ggml_paged_plan_params & params)
    : Plan(params), kernel_(choose_kernel(params.kernel)), kernel_floats_(kernel_.scratch_floats(shape())),
      thread_floats_(kernel_floats_ +
                     state_floats(shape()) * std::max(most_rows(shape()), wide_task_rows * shape().kv_heads)) {
    scratch_.reserve(thread_floats_ * shape().threads);
    CpuPlan::set(Batch{});
}

void CpuPlan::set(const Batch & batch) {
    spare_layout_.build(shape(), batch);
    partials_.reserve(spare_layout_.partial_floats());
    if (parts_done_.size() < static_cast<size_t>(spare_layout_.splits())) {
        parts_done_ = std::vector<std::atomic<int32_t>>(spare_layout_.splits());
    }
    std::swap(layout_, spare_layout_);
}

void CpuPlan::run(const Operands & operands, int32_t thread, int32_t threads) noexcept {
    threads = std::min(threads, shape().threads);
    if (thread >= threads) {
        return;
    }
    if (thread == 0) {
        count_run();
    }
    if (kernel_.run == nullptr) {
        reference_attention(shape(), operands, layout_.sequences(), thread, threads);
        return;
    }

    float * scratch = scratch_.data() + thread * thread_floats_;

    // Each thread starts on the task of its own number, and each task done releases one more.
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

void CpuPlan::run_work(const Operands & operands, const Layout::Work & work, float * scratch) noexcept {
    const size_t part_floats = task_state_floats(shape(), work.task);
    float * states = work.parts == 1 ? scratch + kernel_floats_ : partials_.data() + work.partials;
    kernel_.run(shape(), operands, work.task, scratch, states + work.part * part_floats);
    if (work.parts > 1) {
        std::atomic<int32_t> & done = parts_done_[work.split];
        if (done.fetch_add(1, std::memory_order_acq_rel) + 1 < work.parts) {
            return;
        }
        done.store(0, std::memory_order_relaxed);
    }
    write_result(shape(), operands, work.task, states, work.parts, part_floats);
}

} // namespace ggml_paged
