// Compiles the real kernels and their launches for the CPU. Loading this library installs them in place of CUDA.
#include "cpp/attention/gpu/device.h"
#include "cuda/runtime.cu" // NOLINT(bugprone-suspicious-include)

namespace {

[[gnu::constructor]] void install() {
    ggml_paged::gpu::replace_runtime(ggml_paged::gpu::compiled_runtime());
}

} // namespace
