// Decides which matmuls run on our kernels. ggml computes the others.
#pragma once

#include "cpp/matmul/cpu/runner.h"

#include <map>
#include <string>

namespace ggml_paged {

template <typename Names>
std::string join(const Names & names, const char * separator) {
    std::string text;
    for (const auto & name : names) {
        text.append(text.empty() ? "" : separator).append(name);
    }
    return text;
}

class GGML_PAGED_CLASS_API MatmulDispatch {
public:
    // Uses the fastest instruction set that this CPU runs, or the one that GGML_PAGED_MATMUL names. If the variable is
    // "stock", ggml keeps every matmul. Throws if it has any other value.
    MatmulDispatch();

    // Tags the node for our kernels if they can compute it, and are faster than ggml for its number of tokens. The
    // dispatch must outlive the node.
    void take_if_faster(ggml_tensor & node);

    // Tags the node whatever its number of tokens, which makes it batch-invariant. Returns false if ggml keeps it.
    bool take(ggml_tensor & node);

    void fuse(ggml_cgraph & graph, bool keeps_bits) const { runner_.fuse(graph, keeps_bits); }

    // Returns the name of the instruction set, or "stock".
    const char * kernel_name() const { return kernels_.first; }

    // These count the matmuls that our kernels have computed, and those of them that were fused.
    int64_t runs() const { return runner_.runs() - trial_runs_; }
    int64_t fused_runs() const { return runner_.fused_runs(); }

    // Says which types of weights our kernels have taken, for the log. Returns an empty string if there are none.
    std::string describe() const;

private:
    bool agrees_with_ggml(const ggml_tensor & weights, const WeightFormat & format);

    std::pair<const char *, WeightFormats> kernels_; // The name and the table.
    MatmulRunner runner_;
    std::map<const WeightFormat *, bool> agrees_; // The results of agrees_with_ggml.
    int64_t trial_runs_ = 0;
};

} // namespace ggml_paged
