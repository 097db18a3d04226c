#include "cpp/matmul/float_matmul.h"

namespace ggml_paged {

GGML_PAGED_DISPATCH(GGML_PAGED_FLOAT_ISAS, FloatKernel, float_kernel)

void compute_float_matmul(const FloatMatmul & matmul) {
    static const FloatKernel fastest = *float_kernel_builds().front().code;
    fastest(matmul);
}

} // namespace ggml_paged
