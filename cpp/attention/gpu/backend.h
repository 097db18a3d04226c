#pragma once

#include "cpp/attention/backend.h"
#include "cpp/attention/gpu/device.h"

#include <optional>

namespace ggml_paged::gpu {

// A plan for one card. In a graph it holds no memory there: the tables and the states are tensors of the graph.
class GpuBackend final : public Backend {
public:
    explicit GpuBackend(const ggml_paged_plan_params & params);

    const char * kernel_name() const override;
    void set(const Batch & batch) override;

    // Returns a view. The node's own tensor holds the result and then the softmax states, so that the graph's
    // allocator gives every layer the same memory for them.
    ggml_tensor * add_node(ggml_context * ctx, const Node & node) override;

    // Outside a graph the back end has device memory of its own for the tables and the states.
    void compute(const Node & node, float * result, void * stream) override;

    // For a node that was given to the CPU after all. It is right, slow, and says so.
    void run(const Operands & operands, int32_t thread, int32_t threads) noexcept override;

    const Grid & grid() const { return grid_; }
    const std::vector<int32_t> * device_tables() const override { return &tables_; }

    // The fastest that takes the operands. It may check that kernel on the card, and logs why if it is the plain one.
    Kernel choose_kernel(const Arguments & operands);

    // `kernel` was chosen before the operands had their addresses. The tables and the states are the caller's.
    void launch(Kernel kernel, Arguments arguments, void * stream) const;

private:
    const float * upload_per_head(const float * values, int32_t index, void * stream);

    int32_t card_;
    Card description_;
    Grid grid_;
    std::optional<Kernel> demanded_;
    bool prefers_plain_;
    Kernel latest_kernel_;

    Sequences sequences_;
    Sequences spare_sequences_; // read first, so that a refused batch leaves the old one
    std::vector<int32_t> tables_;

    Memory card_tables_;
    Memory card_states_;
    Memory card_per_head_;
    bool uploaded_ = false;
};

} // namespace ggml_paged::gpu
