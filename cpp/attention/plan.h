#pragma once

#include "cpp/attention/sequences.h"
#include "ggml_paged/attention.h"

// The C handle is the base of every plan.
struct ggml_paged_plan {
    explicit ggml_paged_plan(const ggml_paged_plan_params & params);
    virtual ~ggml_paged_plan() = default;

    const ggml_paged::Shape & shape() const { return shape_; }
    virtual const char * kernel_name() const = 0;

    // A refused batch leaves the old one.
    virtual void set(const ggml_paged::Batch & batch) = 0;

    // On the processor. Every thread from 0 to `threads - 1` must call this once.
    virtual void run(const ggml_paged::Operands & operands, int32_t thread, int32_t threads) noexcept = 0;

protected:
    void count_run() const;

private:
    ggml_paged::Shape shape_;
    int64_t * run_counter_;
};

namespace ggml_paged {

using Plan = ggml_paged_plan;

} // namespace ggml_paged
