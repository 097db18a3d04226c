// Gives tests/gpus.py access to GPU memory, through whichever runtime the library has: CUDA's or the emulator's.
#include "cpp/attention/gpu/device.h"
#include "cpp/common/error.h"

using namespace ggml_paged;

extern "C" {

GGML_PAGED_API ggml_paged_status gpu_allocate(int32_t device, size_t bytes, void ** memory) {
    return guard([&] {
        const gpu::DeviceGuard device_guard(device);
        *memory = gpu::runtime().allocate(bytes);
    });
}

GGML_PAGED_API void gpu_free(void * memory) {
    gpu::runtime().release(memory);
}

GGML_PAGED_API ggml_paged_status gpu_copy(int32_t device, void * to, const void * from, size_t bytes) {
    return guard([&] {
        const gpu::DeviceGuard device_guard(device);
        gpu::runtime().copy(to, from, bytes, nullptr);
        gpu::runtime().wait(nullptr);
    });
}
}
