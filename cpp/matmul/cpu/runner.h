// Computes MUL_MAT and MUL_MAT_ID nodes with the kernels of kernel.h, on the threads of ggml-cpu.
#pragma once

#include "cpp/common/buffer.h"
#include "cpp/common/export.h"
#include "cpp/common/threads.h"
#include "cpp/matmul/cpu/kernels.h"
#include "cpp/matmul/tag.h"

#include <array>
#include <atomic>
#include <vector>

namespace ggml_paged {

// The threads first quantise the activations together. Each then multiplies its own run of strips, and afterwards takes
// over strips that slower threads have not reached.
//
// A runner holds the scratch memory of all its nodes, so they must not be computed at the same time.
class GGML_PAGED_CLASS_API MatmulRunner {
public:
    explicit MatmulRunner(KernelTable kernels) : kernels_(kernels) {}

    // Returns the format of the node's weights if it is a matmul that the kernels can compute, and else nothing.
    static std::optional<WeightFormat> format_for(const ggml_tensor & node);

    // Returns the mean number of tokens that a matrix, or an expert, is multiplied by. It is rounded up.
    static int64_t tokens_per_matrix(const ggml_tensor & node);

    // Makes ggml-cpu pass the node to this runner, which must outlive it. All memory is allocated here.
    void tag(ggml_tensor & node, WeightFormat format);

    // Counts the nodes that have been computed.
    int64_t runs() const { return runs_; }

private:
    // Tokens that are multiplied by the same matrix, and few enough for one call of a kernel.
    struct TokenBlock {
        const char * weights;
        const MatmulToken * tokens;
        int32_t count;
    };

    // The tasks that a thread has yet to start. A task is one strip of one TokenBlock.
    struct alignas(64) TaskQueue {
        std::atomic<int64_t> next;
        int64_t end;
    };

    struct Tasks {
        int64_t first;
        int64_t end;
    };

    void compute(const ggml_paged_cpu_thread & thread, const ggml_tensor & node);
    void quantise(const ggml_paged_cpu_thread & thread, const ggml_tensor & x, const StripKernel & kernel);
    void group_tokens(const ggml_tensor & node, const StripKernel & kernel);
    Tasks claim(const ggml_paged_cpu_thread & thread, int & emptied_queues);
    void multiply(const ggml_paged_cpu_thread & thread, const ggml_tensor & weights, const StripKernel & kernel);

    char * activations() const { return reinterpret_cast<char *>(activations_.data()); }

    std::array<TaskQueue, max_threads> queues_{};
    KernelTable kernels_;
    FloatBuffer activations_;
    std::vector<MatmulToken> tokens_; // These are sorted by matrix.
    std::vector<int64_t> ends_;       // The end of each matrix's tokens.
    std::vector<TokenBlock> blocks_;
    int64_t runs_ = 0;
};

} // namespace ggml_paged
