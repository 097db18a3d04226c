// Replaces runs of nodes in llama.cpp's graphs by fused ops on the CPU: the gated delta net with its norms, the
// convolution of recurrent layers, and the sum of experts.
#pragma once

#include "cpp/common/export.h"
#include "cpp/fused/node.h"
#include "cpp/simd/isa.h"

#include <map>
#include <string>

namespace ggml_paged {

// Returns the kernels of each instruction set that this CPU runs, fastest first. There are none except on x86.
GGML_PAGED_API std::vector<IsaBuild<FusedKernels>> fused_kernels_builds();

class GGML_PAGED_CLASS_API FusedOps {
public:
    // Uses the instruction set that has this name. If none has, it leaves every graph as it is.
    explicit FusedOps(std::string_view isa);
    explicit FusedOps(const FusedKernels * kernels);

    // The graph must not be allocated yet, and the CPU back end must compute all of it. An eval callback would
    // find the replaced nodes empty. This object must outlive the graph.
    void rewrite(ggml_cgraph & graph);

    // Names the ops that graphs have been given, for the log. Returns an empty string if there are none.
    std::string describe() const;

    FusedOp delta_net;
    FusedOp norm;
    FusedOp convolution;
    FusedOp expert_sum;

private:
    bool agrees_with_ggml(const ggml_tensor & node);

    std::map<std::pair<bool, int32_t>, bool> agrees_; // By whether each key has a gate, and by the rollback slots.
};

} // namespace ggml_paged
