#include "cpp/matmul/float_matmul.h"

namespace ggml_paged {

// float_kernel.cpp defines `matmul_kernel` for each instruction set.
GGML_PAGED_DISPATCH(MatmulKernel, matmul_kernel)

void compute_float_matmul(Isa isa, const FloatMatmul & matmul) {
    matmul_kernel_for(isa)(matmul);
}

} // namespace ggml_paged
