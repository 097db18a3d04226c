#include "cpp/attention/cpu/backend.h"

#include "cpp/attention/cpu/kernels.h"
#include "cpp/attention/cpu/state.h"
#include "cpp/attention/reference.h"
#include "cpp/common/ggml_cpu.h"

#include <algorithm>

namespace ggml_paged {

CpuBackend::CpuBackend(const ggml_paged_plan_params & params)
    : Backend(params), kernel_(choose_kernel(params.kernel, shape())), kernel_floats_(kernel_.scratch_floats(shape())),
      thread_floats_(kernel_floats_ +
                     state_floats(shape()) * std::max(most_rows(shape()), prefill_task_rows * shape().kv_heads)) {
    scratch_.reserve(thread_floats_ * shape().threads);
    CpuBackend::set(Batch{});
}

void CpuBackend::set(const Batch & batch) {
    spare_layout_.build(shape(), batch);
    const size_t groups = spare_layout_.waiting_states() * shape().kv_heads;
    waiting_.reserve(groups * group_floats());
    if (parts_done_.size() < groups) {
        parts_done_ = std::vector<std::atomic<int32_t>>(groups);
    }
    std::swap(layout_, spare_layout_);
}

ggml_tensor * CpuBackend::add_node(ggml_context * ctx, const Node & node) {
    if (node.tables != nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "cuda_tables is set, but the plan is for the CPU: set its cuda_device");
    }
    check_room(ctx, 1, sizeof(float) * shape().v_dim * shape().heads * shape().queries);
    return write_node(ctx, node, {shape().v_dim, shape().heads, shape().queries}, *this);
}

// The op runs as a graph of one node, so that ggml provides the threads.
void CpuBackend::compute(const Node & node, float * result, void * /*stream*/) {
    constexpr size_t most_tensors = 8;
    const size_t bytes = ggml_tensor_overhead() + ggml_graph_overhead_custom(most_tensors, false);
    const ggml_context_ptr ctx(ggml_init({bytes, nullptr, true}));
    ggml_tensor * tensor = add_node(ctx.get(), node);
    tensor->data = result;

    ggml_cgraph * graph = ggml_new_graph_custom(ctx.get(), most_tensors, false);
    ggml_build_forward_expand(graph, tensor);
    GgmlCpu().compute(graph, shape().threads);
}

void CpuBackend::run(const Operands & operands, int32_t thread, int32_t threads) noexcept {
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

void CpuBackend::run_work(const Operands & operands, const Layout::Work & work, float * scratch) noexcept {
    const Task & task = work.task;
    float * states = scratch + kernel_floats_;
    kernel_.run(shape(), operands, task, scratch, states);
    for (int32_t kv_head = task.head_begin; kv_head < task.head_end; ++kv_head) {
        for (int32_t i = 0; i < task.query_count; ++i, states += group_floats()) {
            hand_in(operands, task.queries[i], kv_head, layout_.state_from(work, task.queries[i]), states);
        }
    }
}

void CpuBackend::hand_in(const Operands & operands, const Query & query, int32_t kv_head, int32_t part,
                         const float * states) noexcept {
    const auto [first, count] = layout_.states_of(query);
    if (count > 1) {
        float * waiting =
            waiting_.data() + (first * shape().kv_heads + static_cast<size_t>(kv_head) * count) * group_floats();
        std::copy_n(states, group_floats(), waiting + part * group_floats());
        std::atomic<int32_t> & done = parts_done_[first * shape().kv_heads + kv_head];
        if (done.fetch_add(1, std::memory_order_acq_rel) + 1 < count) {
            return;
        }
        done.store(0, std::memory_order_relaxed);
        for (int32_t next = 1; shape().exact && next < count; ++next) {
            kernel_.fold(shape(), waiting, waiting + next * group_floats());
        }
        states = waiting;
    }
    write_result(shape(), operands, query, kv_head, states, shape().exact ? 1 : count);
}

} // namespace ggml_paged
