// The CPU back end. It puts the op into a ggml graph, and gives ggml's threads to a TaskRunner.
#pragma once

#include "cpp/attention/backend.h"
#include "cpp/attention/cpu/runner.h"

namespace ggml_paged {

class CpuBackend final : public Backend {
public:
    explicit CpuBackend(const ggml_paged_plan_params & params) : Backend(params), runner_(shape(), params.kernel) {}

    const char * kernel_name() const override { return runner_.kernel_name(); }
    void set(const Batch & batch) override { runner_.set(batch); }
    ggml_tensor * add_node(ggml_context * ctx, const Node & node) override;
    void compute(const Node & node, float * result, void * stream) override;
    void run(const Operands & operands, int32_t thread, int32_t threads) noexcept override;

private:
    TaskRunner runner_;
};

} // namespace ggml_paged
