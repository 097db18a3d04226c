#include "cpp/attention/plan.h"

#include "cpp/attention/kernels.h"
#include "cpp/attention/reference.h"
#include "cpp/attention/state.h"
#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"
#include "cpp/common/threads.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int32_t max_heads = 1024;
constexpr int32_t max_queries = 1 << 20;

Shape checked_shape(const ggml_paged_plan_params & params) {
    require_range(params.queries, 1, max_queries, "queries");
    require_at_least(params.slots, 1, "slots");
    require_range(params.heads, 1, max_heads, "heads");
    require_range(params.kv_heads, 1, max_heads, "kv_heads");
    require_range(params.k_dim, 1, max_head_dim, "k_dim");
    require_range(params.v_dim, 1, max_head_dim, "v_dim");
    require_at_least(params.window, 0, "window");
    if (params.heads % params.kv_heads != 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, params.heads, " heads cannot be grouped evenly over ", params.kv_heads,
             " KV heads");
    }
    return {params.queries,
            params.slots,
            params.heads,
            params.kv_heads,
            params.heads / params.kv_heads,
            params.k_dim,
            params.v_dim,
            params.window,
            resolve_threads(params.threads),
            params.causal};
}

} // namespace

void Plan::Buffer::reserve(size_t floats) {
    if (floats > floats_) {
        lines_.reset(new Line[ceil_div<size_t>(floats, line_floats)]);
        floats_ = floats;
    }
}

Plan::Plan(const ggml_paged_plan_params & params)
    : shape_(checked_shape(params)), kernel_(choose_kernel(params.kernel)), run_counter_(params.run_counter),
      kernel_floats_(kernel_.scratch_floats(shape_)),
      thread_floats_(kernel_floats_ +
                     state_floats(shape_) * std::max(most_rows(shape_), wide_task_rows * shape_.kv_heads)) {
    scratch_.reserve(thread_floats_ * shape_.threads);
    set(Batch{});
}

void Plan::set(const Batch & batch) {
    spare_layout_.build(shape_, batch);
    partials_.reserve(spare_layout_.partial_floats());
    if (parts_done_.size() < static_cast<size_t>(spare_layout_.splits())) {
        parts_done_ = std::vector<std::atomic<int32_t>>(spare_layout_.splits());
    }
    std::swap(layout_, spare_layout_);
}

void Plan::run(const Operands & operands, int32_t thread, int32_t threads) noexcept {
    threads = std::min(threads, shape_.threads);
    if (thread >= threads) {
        return;
    }
    if (thread == 0 && run_counter_ != nullptr) {
        ++*run_counter_;
    }
    float * scratch = scratch_.data() + thread * thread_floats_;

    if (kernel_.run == nullptr) {
        for (size_t i = thread; i < layout_.queries().size(); i += threads) {
            const Query & query = layout_.queries()[i];
            reference_attention(shape_, operands, query, layout_.runs(query.sequence), scratch);
        }
        return;
    }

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

void Plan::run_work(const Operands & operands, const Layout::Work & work, float * scratch) noexcept {
    const size_t part_floats = task_state_floats(shape_, work.task);
    float * states = work.parts == 1 ? scratch + kernel_floats_ : partials_.data() + work.partials;
    kernel_.run(shape_, operands, work.task, scratch, states + work.part * part_floats);
    if (work.parts > 1) {
        std::atomic<int32_t> & done = parts_done_[work.split];
        if (done.fetch_add(1, std::memory_order_acq_rel) + 1 < work.parts) {
            return;
        }
        done.store(0, std::memory_order_relaxed);
    }
    write_result(shape_, operands, work.task, states, work.parts, part_floats);
}

} // namespace ggml_paged
