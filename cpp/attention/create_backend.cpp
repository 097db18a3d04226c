// Chooses the back end for a plan. This is the only file outside a back end's folder that names the back end's class.
#include "cpp/attention/cpu/backend.h"
#include "cpp/attention/cpu/kernels.h"
#include "cpp/attention/gpu/backend.h"
#include "cpp/common/error.h"

namespace ggml_paged {

std::unique_ptr<Backend> create_backend(const ggml_paged_plan_params & params) {
    if (params.cuda_device == -1) {
        return std::make_unique<CpuBackend>(params);
    }
    if (params.exact) {
        fail(GGML_PAGED_UNSUPPORTED, "exact mode runs on the CPU alone, but cuda_device is ", params.cuda_device);
    }
    auto backend = std::make_unique<gpu::GpuBackend>(params);
    choose_kernel(nullptr, backend->shape()); // This throws if GGML_PAGED_KERNEL names no kernel of either back end.
    return backend;
}

} // namespace ggml_paged
