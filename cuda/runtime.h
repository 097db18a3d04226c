// Everything that the rest of the library asks of CUDA. This header names no CUDA type, so a build without CUDA can
// include it.
#pragma once

#include "cuda/arguments.h"

#include <string>

namespace ggml_paged::gpu {

enum class Kernel : uint8_t { tensor, plain };

struct DeviceInfo {
    std::string name;
    int32_t multiprocessors;
    bool runs_tensor_kernel; // The GPU is sm_80 or later, and so is the code that this build has for it.
};

// A failure throws. A call that names no device works on the thread's current device. `stream` is a cudaStream_t.
class Runtime {
public:
    virtual int32_t device_count() const = 0;
    virtual int32_t device_at(const char * pci_bus_id) const = 0;
    virtual int32_t current_device() const = 0;
    virtual void set_device(int32_t device) const = 0;
    virtual DeviceInfo describe() const = 0;

    virtual void * allocate(size_t bytes) const = 0;
    virtual void * allocate_pinned(size_t bytes) const = 0;
    virtual void release(void * memory) const noexcept = 0;
    virtual void release_pinned(void * memory) const noexcept = 0;

    // Copies between any two kinds of memory. A source in pageable host memory may be reused as soon as this returns.
    virtual void copy(void * to, const void * from, size_t bytes, void * stream) const = 0;
    virtual void wait(void * stream) const = 0;

    // These two calls only launch kernels. They neither allocate nor wait, so a CUDA graph can capture them.
    virtual void attend(Kernel kernel, const Arguments & arguments, void * stream) const = 0;
    virtual void move(const Moves & moves, void * stream) const = 0;

    // Reads the memory, so that the benchmark can measure the GPU's bandwidth. It may overwrite the first word.
    virtual void read(void * memory, size_t bytes, void * stream) const = 0;

protected:
    ~Runtime() = default;
};

// Returns the implementation in runtime.cu.
const Runtime & compiled_runtime();

} // namespace ggml_paged::gpu
