// The part of CUDA's runtime that cuda/runtime.cu calls, over four made-up cards. Work is done as it is launched.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace twin {

struct Card {
    const char * name;
    int architecture;
    int multiprocessors;
    size_t shared_bytes;
};

constexpr size_t hopper_shared_bytes = 227 << 10;

// tests/gpus.py has the same list. With EMULATOR_HOPPER set, each is an sm_90 that keeps its own number of
// multiprocessors.
constexpr Card cards[] = {
    {"twin-small", 89, 3, 99 << 10},
    {"twin-single", 80, 1, 163 << 10},
    {"twin-large", 90, 132, hopper_shared_bytes},
    {"twin-old", 75, 3, 64 << 10},
};

std::string pci_bus_id(int card);

// Launches on such a stream are kept, not run. As in a real capture, nothing may allocate, copy or wait meanwhile.
class Capture {
public:
    bool record(const std::function<bool(Capture * stream)> & launches);
    bool replay() const;
    void add(std::function<bool()> launch) { launches_.push_back(std::move(launch)); }

private:
    std::vector<std::function<bool()>> launches_;
};

} // namespace twin

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorUnknown };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaMemcpyKind { cudaMemcpyDefault };

using cudaStream_t = twin::Capture *;

struct cudaDeviceProp {
    const char * name;
    int multiProcessorCount;
};

struct cudaFuncAttributes {
    int ptxVersion;
    int binaryVersion;
};

namespace twin {

cudaError_t launch(const void * function, const std::function<void()> & kernel, int blocks, int threads,
                   size_t shared_bytes, cudaStream_t stream);
cudaError_t allow_shared_bytes(const void * function, size_t bytes);
Card current_device();

} // namespace twin

cudaError_t cudaGetLastError();
const char * cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int * count);
cudaError_t cudaDeviceGetByPCIBusId(int * card, const char * id);
cudaError_t cudaGetDevice(int * card);
cudaError_t cudaSetDevice(int card);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp * properties, int card);
cudaError_t cudaMalloc(void ** memory, size_t bytes);
cudaError_t cudaMallocHost(void ** memory, size_t bytes);
cudaError_t cudaFree(void * memory);
cudaError_t cudaFreeHost(void * memory);
cudaError_t cudaMemcpyAsync(void * to, const void * from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes * attributes, Kernel *) {
    attributes->ptxVersion = attributes->binaryVersion = twin::current_device().architecture;
    return cudaSuccess;
}

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel * kernel, cudaFuncAttribute, int bytes) {
    return twin::allow_shared_bytes(reinterpret_cast<const void *>(kernel), bytes);
}
