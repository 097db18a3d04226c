// Decides which matmuls run on our kernels. ggml computes the others.
#pragma once

#include "cpp/common/export.h"
#include "cpp/matmul/cpu/runner.h"

#include <map>
#include <memory>
#include <string>

namespace ggml_paged {

class GGML_PAGED_CLASS_API MatmulDispatch {
public:
    // Uses the fastest kernels that this CPU runs, or those that GGML_PAGED_MATMUL names: "stock" names none. Throws if
    // the variable has any other value.
    MatmulDispatch();

    // Tags the node for our kernels if they can compute it, and are faster than ggml for its number of tokens. The
    // dispatch must outlive the node.
    void take_if_faster(ggml_tensor & node);

    // The same for any number of tokens, which makes the matmul batch-invariant. Returns false if ggml keeps the node.
    bool take(ggml_tensor & node);

    // Returns the name of the instruction set, or "stock".
    const char * kernel_name() const { return runner_ ? name_of(isa_) : "stock"; }

    // Counts the matmuls that our kernels have computed.
    int64_t runs() const { return runner_ ? runner_->runs() - trial_runs_ : 0; }

    // Says which types of weights our kernels have taken, for the log. Returns an empty string if there are none.
    std::string describe() const;

private:
    bool agrees_with_ggml(const ggml_tensor & weights, WeightFormat format);

    struct Trial {
        ggml_type type;
        bool agrees;
    };

    Int8Isa isa_{};
    std::unique_ptr<MatmulRunner> runner_; // This is null if ggml computes every matmul.
    std::map<WeightFormat, Trial> trials_;
    int64_t trial_runs_ = 0;
};

} // namespace ggml_paged
