// Computes MUL_MAT and MUL_MAT_ID nodes with the kernels of kernel.h, on the threads of ggml-cpu.
#pragma once

#include "cpp/common/buffer.h"
#include "cpp/common/export.h"
#include "cpp/matmul/cpu/kernel.h"
#include "cpp/matmul/cpu/tasks.h"
#include "cpp/matmul/tagging.h"
#include "cpp/simd/isa.h"

#include <vector>

namespace ggml_paged {

// Returns the table of each instruction set that this CPU runs, fastest first. There are none except on x86.
GGML_PAGED_API std::vector<IsaBuild<WeightFormats>> weight_formats_builds();

// Says where a matmul's result goes: to the matmul's own node, or through an epilogue to the last node of a fused run.
struct MatmulOutput {
    Epilogue epilogue;
    bool is_quantised; // The runner's previous matmul has left the same activations in the same form.
    const ggml_tensor * result;

    // For Epilogue::add, its rows are broadcast over the result's. For Epilogue::swiglu it is the weights of the up
    // projection. They may be the matmul's own, whose first half of the rows is then the gate's.
    const ggml_tensor * operand;
};

// The threads first quantise the activations together. Each then multiplies its own share of the strips, and afterwards
// steals strips from slower threads. A barrier lies between, so the result may overlap the activations.
//
// A runner holds the scratch memory of all its nodes, so they must not be computed at the same time.
class GGML_PAGED_CLASS_API MatmulRunner {
public:
    explicit MatmulRunner(const WeightFormats & formats);

    // Returns the format of the node's weights if the node is a matmul that the kernels can compute, and else null.
    const WeightFormat * format_for(const ggml_tensor & node) const;

    // Returns the mean number of tokens that a matrix, or an expert, is multiplied by. It is rounded up.
    static int64_t tokens_per_matrix(const ggml_tensor & node);

    // Makes ggml-cpu pass the node to this runner, which must outlive it. All memory is allocated here.
    void tag(ggml_tensor & node, const WeightFormat & format);

    // Finds runs of nodes that begin with a tagged matmul. The matmul then writes the result of the run's last node,
    // and ggml skips the rest of the run. The CPU back end must compute the whole graph, with no eval callback.
    // With `keeps_bits`, it fuses only what changes no bit of a result.
    void fuse(ggml_cgraph & graph, bool keeps_bits) const;

    // These count the matmuls that have been computed, and those of them that had an epilogue.
    int64_t runs() const { return runs_; }
    int64_t fused_runs() const { return fused_runs_; }

private:
    bool has_tagged(const ggml_tensor & node) const;
    static MatmulOutput output_of(const ggml_tensor & node);
    static void set_output(ggml_tensor & node, const MatmulOutput & output);
    void share_activations(ggml_cgraph & graph) const;
    void compute(const ggml_paged_cpu_thread & thread, const ggml_tensor & node);
    void quantise(const ggml_paged_cpu_thread & thread, const ggml_tensor & x, const StripKernel & kernel);
    void group_tokens(const ggml_tensor & node, const MatmulOutput & output, const StripKernel & kernel);
    void multiply(int thread, const ggml_tensor & weights, const MatmulOutput & output, const StripKernel & kernel);

    char * activations() const { return reinterpret_cast<char *>(activations_.data()); }

    MatmulTasks tasks_;
    WeightFormats formats_;
    FloatBuffer activations_;
    std::vector<MatmulToken> tokens_; // These are sorted by matrix. Those that are routed to no expert come last.
    std::vector<int64_t> counts_;     // The number of tokens for each matrix.
    std::vector<int64_t> ends_;       // The end of each matrix's tokens.
    bool is_numa_;
    int64_t runs_ = 0;
    int64_t fused_runs_ = 0;
};

} // namespace ggml_paged
