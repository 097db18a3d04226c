// The interface of an attention back end. To add one, implement it in a folder beside cpu/ and gpu/, and choose it in
// create_backend.cpp.
#pragma once

#include "cpp/attention/node.h"
#include "cpp/attention/sequences.h"
#include "ggml_paged/attention.h"

#include <memory>
#include <vector>

// This is the back ends' base class, which C++ calls `Backend` (node.h) and the C API calls a plan. An instance serves
// one shape. It plans a batch once, and then computes that batch for each layer.
struct ggml_paged_plan {
    explicit ggml_paged_plan(const ggml_paged_plan_params & params);
    virtual ~ggml_paged_plan() = default;

    const ggml_paged::Shape & shape() const { return shape_; }
    virtual const char * kernel_name() const = 0;

    // Plans the batch. If the batch is refused, the previous plan stays.
    virtual void set(const ggml_paged::Batch & batch) = 0;

    // Adds the op to a graph, and returns the tensor that will hold the result: [v_dim, heads, queries].
    virtual ggml_tensor * add_node(ggml_context * ctx, const ggml_paged::Node & node) = 0;

    // Computes the op outside a graph. The tensors and `result` lie in this back end's memory.
    virtual void compute(const ggml_paged::Node & node, float * result, void * stream) = 0;

    // Computes a node that ggml has given to the CPU. Every thread from 0 to `threads - 1` must call this once.
    virtual void run(const ggml_paged::Operands & operands, int32_t thread, int32_t threads) noexcept = 0;

    // Returns the planned batch as the device's kernels read it, or null if the back end needs no copy on a device.
    virtual const std::vector<int32_t> * device_tables() const { return nullptr; }

protected:
    // Adds one to the caller's run_counter, if there is one.
    void count_run() const;

private:
    ggml_paged::Shape shape_;
    int64_t * run_counter_;
};

namespace ggml_paged {

// Returns the back end for the device that `params` names.
std::unique_ptr<Backend> create_backend(const ggml_paged_plan_params & params);

} // namespace ggml_paged
