// The real kernels and their launches, compiled for the CPU. Loading this library puts them in CUDA's place.
#include "cpp/attention/gpu/device.h"
#include "cuda/runtime.cu" // NOLINT(bugprone-suspicious-include)

namespace {

[[gnu::constructor]] void install() {
    ggml_paged::gpu::replace_runtime(ggml_paged::gpu::compiled_runtime());
}

} // namespace
