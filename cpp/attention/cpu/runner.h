// Runs the tasks of a batch on the CPU's threads. It needs no ggml, so the tests can build it for another CPU.
#pragma once

#include "cpp/attention/cpu/layout.h"
#include "cpp/attention/cpu/state.h"
#include "cpp/common/buffer.h"

#include <atomic>

namespace ggml_paged {

// A ggml custom op has no barrier, so no thread here waits for another. Threads take tasks from a counter. With split-K
// or cascade attention a query has several softmax states, and the thread that finishes the last state merges them all.
// That spares each layer the second node, and the barrier, that a separate merge would need.
class TaskRunner {
public:
    // `kernel` is a name for choose_kernel(), and may be null. A new runner has an empty batch.
    TaskRunner(const Shape & shape, const char * kernel);

    const Shape & shape() const { return shape_; }
    const char * kernel_name() const { return kernel_.name; }

    // Plans the batch, and allocates all that `run` needs. If the batch is refused, the previous plan stays.
    void set(const Batch & batch);

    // Computes the batch. Every thread from 0 to `threads - 1` must call this once.
    void run(const Operands & operands, int32_t thread, int32_t threads) noexcept;

private:
    void run_work(const Operands & operands, const Layout::Work & work, float * scratch) noexcept;
    void add_state(const Operands & operands, const Query & query, int32_t kv_head, int32_t index,
                   const float * states) noexcept;

    // Returns the size of one state for each query head of a KV head.
    size_t group_floats() const { return state_floats(shape_) * shape_.group; }

    Shape shape_;
    const Kernel & kernel_;

    Layout layout_;
    Layout spare_layout_; // A new batch is planned here first, so that a refused batch leaves `layout_` intact.

    // Each thread has `thread_floats_` of the scratch memory: `kernel_floats_` for the kernel, then a task's states.
    size_t kernel_floats_;
    size_t thread_floats_;
    FloatBuffer scratch_;
    FloatBuffer partial_states_; // [query][KV head][state of the query][group_floats()]

    // These counters return to zero by the end of each run.
    std::vector<std::atomic<int32_t>> states_done_; // [the query's first partial state][KV head]
    std::atomic<size_t> tasks_done_{0};
};

} // namespace ggml_paged
