// Replaces runs of nodes in llama.cpp's graphs by fused ops on the CPU: the gated delta net with its norms, Mamba 2's
// scan, the convolution of recurrent layers, and the sum of experts.
#pragma once

#include "cpp/common/export.h"
#include "cpp/fused/node.h"
#include "cpp/simd/isa.h"

#include <map>
#include <string>
#include <tuple>

namespace ggml_paged {

// Returns the kernels of each instruction set that this CPU runs, fastest first. There are none except on x86.
GGML_PAGED_API std::vector<IsaBuild<FusedKernels>> fused_kernels_builds();

class GGML_PAGED_CLASS_API FusedOps {
public:
    // Uses the instruction set that has this name. If none has, it leaves every graph as it is.
    explicit FusedOps(std::string_view isa);
    explicit FusedOps(const FusedKernels * kernels);
    FusedOps(const FusedOps &) = delete;
    FusedOps & operator=(const FusedOps &) = delete;

    // The graph must not be allocated yet, and the CPU back end must compute all of it. An eval callback would
    // find the replaced nodes empty. This object must outlive the graph.
    void rewrite(ggml_cgraph & graph);

    // Names the ops that graphs have been given, for the log. Returns an empty string if there are none.
    std::string describe() const;

    DraftJournal journal;
    FusedOp delta_net;
    FusedOp scan;
    FusedOp norm;
    FusedOp convolution;
    FusedOp expert_sum;

private:
    bool agrees_with_ggml(const ggml_tensor & node);

    // The key is the op, whether a delta net has a gate for each key, and the rollback slots.
    std::map<std::tuple<ggml_op, bool, int32_t>, bool> agrees_;
};

} // namespace ggml_paged
