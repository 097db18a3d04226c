// Emulates the part of CUDA's runtime that cuda/runtime.cu calls, with four made-up GPUs. A launch runs at once, unless
// it is being captured.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace emulator {

struct Gpu {
    const char * name;
    int architecture;
    int multiprocessors;
    size_t shared_bytes;
};

constexpr size_t hopper_shared_bytes = 227 << 10;

// tests/gpus.py names these GPUs by index. With EMULATOR_HOPPER set, each becomes an sm_90 and keeps its number of SMs.
constexpr Gpu gpus[] = {
    {"emulated-small", 89, 3, 99 << 10},
    {"emulated-single", 80, 1, 163 << 10},
    {"emulated-large", 90, 132, hopper_shared_bytes},
    {"emulated-old", 75, 3, 64 << 10},
};

std::string pci_bus_id(int device);

// A stream that records launches for replay, as a CUDA graph does. As in a real capture, nothing may allocate, copy or
// wait while it records.
class Capture {
public:
    bool record(const std::function<bool(Capture * stream)> & launches);
    bool replay() const;
    void add(std::function<bool()> launch) { launches_.push_back(std::move(launch)); }

private:
    std::vector<std::function<bool()>> launches_;
};

} // namespace emulator

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorUnknown };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaMemcpyKind { cudaMemcpyDefault };

using cudaStream_t = emulator::Capture *;

struct cudaDeviceProp {
    const char * name;
    int multiProcessorCount;
};

struct cudaFuncAttributes {
    int ptxVersion;
    int binaryVersion;
};

namespace emulator {

cudaError_t launch(const void * function, const std::function<void()> & kernel, const std::function<void()> & after,
                   int blocks, int threads, size_t shared_bytes, cudaStream_t stream);
cudaError_t allow_shared_bytes(const void * function, size_t bytes);
Gpu current_device();

} // namespace emulator

cudaError_t cudaGetLastError();
const char * cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int * count);
cudaError_t cudaDriverGetVersion(int * version);
cudaError_t cudaDeviceGetByPCIBusId(int * device, const char * id);
cudaError_t cudaGetDevice(int * device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp * properties, int device);
cudaError_t cudaMalloc(void ** memory, size_t bytes);
cudaError_t cudaMallocHost(void ** memory, size_t bytes);
cudaError_t cudaFree(void * memory);
cudaError_t cudaFreeHost(void * memory);
cudaError_t cudaMemcpyAsync(void * to, const void * from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaMemsetAsync(void * memory, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemGetInfo(size_t * free, size_t * total);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes * attributes, Kernel *) {
    attributes->ptxVersion = attributes->binaryVersion = emulator::current_device().architecture;
    return cudaSuccess;
}

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel * kernel, cudaFuncAttribute, int bytes) {
    return emulator::allow_shared_bytes(reinterpret_cast<const void *>(kernel), bytes);
}

// CUDA keeps 1 KiB of an SM's shared memory for each block. The attention kernels' registers allow two blocks.
template <typename Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int * blocks, Kernel *, int, size_t shared_bytes) {
    *blocks = (emulator::current_device().shared_bytes + 1024) / (shared_bytes + 1024) > 1 ? 2 : 1;
    return cudaSuccess;
}
