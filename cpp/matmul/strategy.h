// Strategies that make a ggml matmul batch-invariant, for exact mode. By default ggml chooses a kernel by the number of
// rows, and its kernels round differently.
#pragma once

#include "cpp/common/buffer.h"
#include "cpp/matmul/tagging.h"

#include <vector>

namespace ggml_paged {

enum class MatmulStrategy : uint8_t {
    stock,        // ggml computes the node unchanged.
    float_kernel, // float_matmul.h computes the node. The weights must be f32, f16 or bf16.
    padded,       // The rows are padded to a multiple of 4, so that repacked weights never take ggml's one-row kernel.
    row_by_row,   // ggml multiplies each row as a separate matrix.
    reference,    // ggml takes its reference path (use_ref) for this node only.
};

// Returns words for the log.
const char * name_of(MatmulStrategy strategy);

// Returns the strategies that could compute the node, fastest first. The last strategy is always batch-invariant, and
// the others must first pass is_invariant().
std::vector<MatmulStrategy> strategies_for(const ggml_tensor & node);

// True if the strategy gives each row the same bits in trial batches of 1 to 39 rows, on several numbers of threads.
bool is_invariant(const ggml_tensor & node, MatmulStrategy strategy, int32_t threads);

// Tags the node, so that ggml-cpu computes it with the strategy. Padded rows are multiplied in `scratch`, which must
// outlive the node, and which any number of nodes may share.
void set_strategy(MatmulStrategy strategy, ggml_tensor & node, FloatBuffer & scratch);

} // namespace ggml_paged
