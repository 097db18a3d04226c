#pragma once

#include "cpp/attention/backend.h"
#include "cpp/attention/cpu/layout.h"
#include "cpp/common/buffer.h"

#include <atomic>

namespace ggml_paged {

// Runs a layout's tasks on the threads that ggml sends into the op. `set` allocates all that `run` needs.
//
// A custom op has no barrier, so nothing here waits: threads take tasks from a counter, and the one that finishes the
// last part of a query merges it. That spares each layer the second node, and the barrier, that a merge would need.
class CpuBackend final : public Backend {
public:
    explicit CpuBackend(const ggml_paged_plan_params & params);

    const char * kernel_name() const override { return kernel_.name; }
    void set(const Batch & batch) override;
    ggml_tensor * add_node(ggml_context * ctx, const Node & node) override;
    void compute(const Node & node, float * result, void * stream) override;
    void run(const Operands & operands, int32_t thread, int32_t threads) noexcept override;

private:
    void run_work(const Operands & operands, const Layout::Work & work, float * scratch) noexcept;
    void hand_in(const Operands & operands, const Query & query, int32_t kv_head, int32_t part,
                 const float * states) noexcept;

    // The states of one query and KV head.
    size_t group_floats() const { return state_floats(shape()) * shape().group; }

    const Kernel & kernel_;

    Layout layout_;
    Layout spare_layout_; // built first, so that a refused batch leaves the old one

    size_t kernel_floats_; // a thread's scratch: the kernel's own, then a task's states
    size_t thread_floats_;
    FloatBuffer scratch_;
    FloatBuffer waiting_; // [query][KV head][part], each of group_floats()

    // Both return to zero by the end of each run.
    std::vector<std::atomic<int32_t>> parts_done_; // [the query's first waiting state][KV head]
    std::atomic<size_t> tasks_done_{0};
};

} // namespace ggml_paged
