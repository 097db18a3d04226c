#include "driver.h"

#include "block.h"
#include "report.h"
#include "timeline.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <map>
#include <mutex>

namespace {

constexpr int gpu_count = std::size(emulator::gpus);
constexpr size_t gpu_bytes = size_t{16} << 30;

thread_local int device_in_use = 0;
thread_local bool capturing = false;
thread_local std::string last_error;

cudaError_t failure(std::string text, cudaError_t error = cudaErrorUnknown) {
    last_error = std::move(text);
    return error;
}

cudaError_t outside_capture() {
    return capturing ? failure("only launches may be captured") : cudaSuccess;
}

// Raises the current GPU's shared memory limit for a kernel to at least `bytes`, and returns the limit.
size_t shared_limit(const void * function, size_t bytes) {
    static std::mutex mutex;
    static std::map<std::pair<int, const void *>, size_t> limits;
    const std::scoped_lock lock(mutex);
    size_t & limit = limits[{device_in_use, function}];
    return limit = std::max(limit, bytes);
}

} // namespace

namespace emulator {

std::string pci_bus_id(int device) {
    return "0000:0" + std::to_string(device + 1) + ":00.0";
}

Gpu current_device() {
    static const bool all_hopper = std::getenv("EMULATOR_HOPPER") != nullptr;
    const Gpu & gpu = gpus[device_in_use];
    return all_hopper ? Gpu{gpu.name, 90, gpu.multiprocessors, hopper_shared_bytes} : gpu;
}

bool Capture::record(const std::function<bool(Capture *)> & launches) {
    launches_.clear();
    capturing = true;
    const bool recorded = launches(this);
    capturing = false;
    return recorded;
}

bool Capture::replay() const {
    return std::all_of(launches_.begin(), launches_.end(), [](const auto & launch) { return launch(); });
}

cudaError_t allow_shared_bytes(const void * function, size_t bytes) {
    if (bytes > current_device().shared_bytes) {
        return failure("the GPU has less shared memory");
    }
    shared_limit(function, bytes);
    return cudaSuccess;
}

cudaError_t launch(const void * function, const std::function<void()> & kernel, const std::function<void()> & after,
                   int blocks, int threads, size_t shared_bytes, cudaStream_t stream) {
    if (blocks < 1 || shared_bytes > shared_limit(function, 48 << 10)) {
        return failure("a launch of " + std::to_string(blocks) + " blocks with " + std::to_string(shared_bytes) +
                       " bytes of shared memory is invalid");
    }
    count("launches of " + std::to_string(blocks) + " x " + std::to_string(threads) + " threads with " +
          std::to_string(shared_bytes) + " bytes");
    const auto run = [=] {
        last_error = run_launch(kernel, blocks, threads, shared_bytes);
        after();
        return last_error.empty();
    };
    if (stream != nullptr) {
        stream->add(run);
        return cudaSuccess;
    }
    return outside_capture() == cudaSuccess && run() ? cudaSuccess : cudaErrorUnknown;
}

} // namespace emulator

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

const char * cudaGetErrorString(cudaError_t) {
    return last_error.c_str();
}

cudaError_t cudaGetDeviceCount(int * count) {
    *count = gpu_count;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int * version) {
    *version = std::getenv("EMULATOR_NEWER_DRIVER") != nullptr ? 13010 : 13000;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetByPCIBusId(int * device, const char * id) {
    for (*device = 0; *device < gpu_count; ++*device) {
        if (emulator::pci_bus_id(*device) == id) {
            return cudaSuccess;
        }
    }
    return failure("invalid device");
}

cudaError_t cudaGetDevice(int * device) {
    *device = device_in_use;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= gpu_count) {
        return failure("invalid device");
    }
    device_in_use = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp * properties, int device) {
    *properties = {emulator::gpus[device].name, emulator::gpus[device].multiprocessors};
    return cudaSuccess;
}

// New memory is filled with NaN, but only its first 64 MiB, so that the pages of the largest pools stay uncommitted.
cudaError_t cudaMalloc(void ** memory, size_t bytes) {
    if (capturing) {
        return outside_capture();
    }
    if (bytes > gpu_bytes || posix_memalign(memory, 256, bytes) != 0) {
        return failure("out of memory", cudaErrorMemoryAllocation);
    }
    std::memset(*memory, 0xff, std::min(bytes, size_t{64} << 20));
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void ** memory, size_t bytes) {
    return cudaMalloc(memory, bytes);
}

cudaError_t cudaFree(void * memory) {
    emulator::finish_all();
    std::free(memory);
    return outside_capture();
}

cudaError_t cudaFreeHost(void * memory) {
    return cudaFree(memory);
}

cudaError_t cudaMemcpyAsync(void * to, const void * from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
    std::memcpy(to, from, bytes);
    return outside_capture();
}

cudaError_t cudaMemsetAsync(void * memory, int value, size_t bytes, cudaStream_t) {
    std::memset(memory, value, bytes);
    return outside_capture();
}

cudaError_t cudaMemGetInfo(size_t * free, size_t * total) {
    const char * mib = std::getenv("EMULATOR_FREE_MIB");
    *free = mib != nullptr ? std::stoull(mib) << 20 : gpu_bytes;
    *total = gpu_bytes;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
    return outside_capture();
}
