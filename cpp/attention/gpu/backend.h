// Implements attention on NVIDIA GPUs, and is the example to follow for another device. `set` turns a batch into tables
// (tables.h), `add_node` makes a node that ggml-cuda launches (node.cpp), and cuda/ holds the kernels.
#pragma once

#include "cpp/attention/backend.h"
#include "cpp/attention/gpu/device.h"

#include <optional>

namespace ggml_paged::gpu {

// Plans and computes attention on one GPU. In a ggml graph it owns no device memory, because the tables and the
// softmax states are tensors of the graph.
class GpuBackend final : public Backend {
public:
    explicit GpuBackend(const ggml_paged_plan_params & params);

    const char * kernel_name() const override;
    void set(const Batch & batch) override;

    // Returns a view of the result. The node's own tensor also holds the softmax states, so that the graph's allocator
    // gives every layer the same memory for them.
    ggml_tensor * add_node(ggml_context * ctx, const Node & node) override;

    // Outside a graph, the back end allocates device memory of its own for the tables and the softmax states.
    void compute(const Node & node, float * result, void * stream) override;

    // Runs the scalar reference and logs a warning, because ggml should have given this node to the GPU.
    void run(const Operands & operands, int32_t thread, int32_t threads) noexcept override;

    const std::vector<int32_t> * device_tables() const override { return &tables_; }

    // The next two methods are not part of the interface. A node's launch function in node.cpp calls them.

    const Grid & grid() const { return grid_; }

    // Launches `kernel`. A graph chooses it before the tensors have addresses, so the plain kernel runs instead if
    // those do not suit the tensor-core kernel. The caller provides the tables and the memory for the softmax states.
    void launch(Kernel kernel, Arguments arguments, void * stream) const;

private:
    // Returns the fastest kernel that takes these arguments, and logs why if it has to fall back to the plain kernel.
    // It may run the tensor-core kernel's self-check on the GPU.
    Kernel choose_kernel(const Arguments & arguments);

    // Copies one float for each head to the device: the ALiBi slopes at `index` 0, or the sinks at 1.
    const float * upload_per_head(const float * values, int32_t index, void * stream);

    int32_t device_;
    DeviceInfo info_;
    std::optional<Kernel> required_kernel_; // The plan's parameters may name a kernel.
    bool prefers_plain_;
    Kernel latest_kernel_;
    Grid grid_;

    Sequences sequences_;
    Sequences next_sequences_; // `set` reads a batch into this first, so that a refused batch changes nothing.
    std::vector<int32_t> tables_;

    // Only `compute`, which runs outside a graph, uses the fields below.
    Memory uploaded_tables_;
    Memory states_;
    Memory uploaded_per_head_;
    bool tables_are_uploaded_ = false;
};

} // namespace ggml_paged::gpu
