// Declares everything that the rest of the library asks of CUDA. This header names no CUDA type, so a build without
// CUDA can include it.
#pragma once

#include "cuda/arguments.h"

#include <optional>
#include <string>

namespace ggml_paged::gpu {

enum class Kernel : uint8_t { tensor, plain };

struct DeviceInfo {
    std::string name;
    int32_t multiprocessors;
    int32_t architecture;    // of the code that this build has for the GPU, such as 86
    bool runs_tensor_kernel; // Both the GPU and the code that this build has for it are sm_80 or later.
    std::string software;    // This names the driver's version, and the code of this build that the GPU runs.
};

// Wraps CUDA's virtual memory management, on the thread's current device. A method that fails throws.
class VirtualMemory {
public:
    using Page = uint64_t; // a handle of physical memory

    virtual size_t page_bytes() const = 0;
    virtual char * reserve_addresses(size_t bytes) const = 0;
    virtual void release_addresses(char * first, size_t bytes) const noexcept = 0;

    // Returns nothing if the GPU's memory is full. A released page lives on until it is no longer mapped.
    virtual std::optional<Page> create_page(size_t bytes) const = 0;
    virtual void release_page(Page page) const noexcept = 0;

    // A page may be mapped at several addresses. Call `unmap` only when no kernel is using the address.
    virtual void map(char * address, size_t bytes, Page page) const = 0;
    virtual void unmap(char * address, size_t bytes) const noexcept = 0;

protected:
    ~VirtualMemory() = default;
};

// A method that fails throws. One that names no device uses the thread's current device. `stream` is a cudaStream_t.
class Runtime {
public:
    virtual int32_t device_count() const = 0;
    virtual int32_t device_at(const char * pci_bus_id) const = 0;
    virtual int32_t current_device() const = 0;
    virtual void set_device(int32_t device) const = 0;
    virtual DeviceInfo describe() const = 0;

    // Reads the clock by which work that the caller has waited for is timed.
    virtual double seconds() const = 0;

    // Returns how many of the kernel's thread blocks fit an SM at these head sizes, whatever the KV's types.
    virtual int32_t occupancy(Kernel kernel, int32_t k_dim, int32_t v_dim) const = 0;

    // Throws if the driver or the GPU has no virtual memory management.
    virtual const VirtualMemory & virtual_memory() const = 0;

    virtual size_t free_bytes() const = 0;
    virtual void * allocate(size_t bytes) const = 0;
    virtual void * allocate_pinned(size_t bytes) const = 0;
    virtual void release(void * memory) const noexcept = 0;
    virtual void release_pinned(void * memory) const noexcept = 0;

    // Copies between any two kinds of memory. A source in pageable host memory may be reused as soon as this returns.
    virtual void copy(void * to, const void * from, size_t bytes, void * stream) const = 0;
    virtual void fill(void * memory, uint8_t value, size_t bytes, void * stream) const = 0;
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
