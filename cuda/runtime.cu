// Implements cuda/runtime.h: the kernel launches, and the few calls of CUDA's runtime that the library needs.
#include "cuda/runtime.h"

#include "cpp/common/error.h"
#include "cuda/driver_memory.h"
#include "cuda/kernels/memory.h"
#include "cuda/kernels/merge.h"
#include "cuda/kernels/plain.h"
#include "cuda/kernels/tensor.h"

#include <cstdlib>
#include <string_view>

namespace ggml_paged::gpu {
namespace {

void check(cudaError_t error, const char * action, ggml_paged_status status = GGML_PAGED_INTERNAL) {
    if (error != cudaSuccess) {
        cudaGetLastError(); // Clear the error, or a later call would report it again.
        fail(error == cudaErrorMemoryAllocation ? GGML_PAGED_OUT_OF_MEMORY : status, "CUDA could not ", action, ": ",
             cudaGetErrorString(error));
    }
}

cudaStream_t as_stream(void * stream) {
    return static_cast<cudaStream_t>(stream);
}

// Says what this build's kernels can do on the current GPU.
struct KernelFeatures {
    int architecture; // of the PTX
    bool runs_tensor_kernel;
    bool may_use_wgmma; // Only code for sm_90a uses wgmma, but CUDA reports sm_90a as sm_90.
    bool uses_pdl;      // programmatic dependent launch
};

KernelFeatures kernel_features() {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, tensor::attend<64>),
          "load the kernels, so CMAKE_CUDA_ARCHITECTURES may lack this GPU", GGML_PAGED_UNSUPPORTED);
    static const bool pdl_is_off = [] {
        const char * value = std::getenv("GGML_CUDA_PDL"); // ggml-cuda's switch
        return value != nullptr && std::string_view(value) == "0";
    }();
    return {attributes.ptxVersion, attributes.ptxVersion >= 80,
            attributes.ptxVersion == 90 && attributes.binaryVersion == 90,
            compiles_pdl && attributes.ptxVersion >= 90 && !pdl_is_off};
}

struct AttentionKernel {
    void (*function)(Arguments);
    size_t shared_bytes;
    int max_shared_bytes;
};

template <int Dim>
AttentionKernel tensor_kernel(const Arguments & a, KernelFeatures features) {
    return {tensor::attend<Dim>, tensor::shared_bytes<Dim>(a, features.may_use_wgmma, features.architecture),
            features.may_use_wgmma ? tensor::max_wgmma_shared_bytes : tensor::max_shared_bytes};
}

AttentionKernel attention_kernel(Kernel kernel, const Arguments & a, KernelFeatures features) {
    if (kernel == Kernel::plain) {
        return {plain::attend, plain::shared_bytes(a), plain::max_shared_bytes};
    }
    const int dim = std::max(a.k.dim, a.v.dim);
    if (dim <= 64) {
        return tensor_kernel<64>(a, features);
    }
    return dim <= 128 ? tensor_kernel<128>(a, features) : tensor_kernel<256>(a, features);
}

// The limit is raised to a constant and not to this launch's need, because host threads that launch at once share it.
void allow_shared_memory(const AttentionKernel & kernel) {
    constexpr size_t default_limit = 48 << 10;
    if (kernel.shared_bytes > default_limit) {
        check(
            cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.max_shared_bytes),
            "give the kernel its shared memory");
    }
}

KvRows rows_to_size(Type type, int32_t dim) {
    const int32_t blocks = (dim + quant_block_values - 1) / quant_block_values;
    return {nullptr, 0, 0, type == Type::f16 ? 2 * dim : blocks * quant_block_bytes(type), dim, type};
}

class CudaRuntime final : public Runtime {
public:
    int32_t device_count() const override {
        int count = 0;
        check(cudaGetDeviceCount(&count), "find a GPU", GGML_PAGED_UNSUPPORTED);
        return count;
    }

    int32_t device_at(const char * pci_bus_id) const override {
        int device = 0;
        check(cudaDeviceGetByPCIBusId(&device, pci_bus_id), "find the GPU", GGML_PAGED_UNSUPPORTED);
        return device;
    }

    int32_t current_device() const override {
        int device = 0;
        check(cudaGetDevice(&device), "name the current GPU");
        return device;
    }

    void set_device(int32_t device) const override { check(cudaSetDevice(device), "select the GPU"); }

    DeviceInfo describe() const override {
        cudaDeviceProp properties;
        check(cudaGetDeviceProperties(&properties, current_device()), "describe the GPU");
        int driver = 0;
        check(cudaDriverGetVersion(&driver), "give the driver's version");
        const KernelFeatures features = kernel_features();
        return {properties.name, properties.multiProcessorCount, features.architecture, features.runs_tensor_kernel,
                "driver " + std::to_string(driver) + ", code for sm_" + std::to_string(features.architecture) +
                    (features.uses_pdl ? " with PDL" : "")};
    }

    double seconds() const override { return clock_seconds(); }

    // f16 and q8_0 take the most shared memory, but which pairing of the two is largest varies, so all four are tried.
    int32_t occupancy(Kernel kernel, int32_t k_dim, int32_t v_dim) const override {
        int fewest = INT32_MAX;
        for (const Type k_type : {Type::f16, Type::q8_0}) {
            for (const Type v_type : {Type::f16, Type::q8_0}) {
                Arguments a{};
                a.k = rows_to_size(k_type, k_dim);
                a.v = rows_to_size(v_type, v_dim);
                const AttentionKernel chosen = attention_kernel(kernel, a, kernel_features());
                allow_shared_memory(chosen);
                int blocks = 0;
                check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, chosen.function, block_threads,
                                                                    chosen.shared_bytes),
                      "give the kernel's occupancy");
                fewest = std::min(fewest, blocks);
            }
        }
        return fewest;
    }

    const VirtualMemory & virtual_memory() const override {
        static const DriverMemory memory;
        memory.require_support();
        return memory;
    }

    size_t free_bytes() const override {
        size_t free = 0;
        size_t total = 0;
        check(cudaMemGetInfo(&free, &total), "measure the GPU's free memory");
        return free;
    }

    void * allocate(size_t bytes) const override {
        void * memory = nullptr;
        check(cudaMalloc(&memory, bytes), ("allocate " + std::to_string(bytes) + " bytes on the GPU").c_str());
        return memory;
    }

    void * allocate_pinned(size_t bytes) const override {
        void * memory = nullptr;
        check(cudaMallocHost(&memory, bytes), ("pin " + std::to_string(bytes) + " bytes of host memory").c_str());
        return memory;
    }

    void release(void * memory) const noexcept override { cudaFree(memory); }
    void release_pinned(void * memory) const noexcept override { cudaFreeHost(memory); }

    void copy(void * to, const void * from, size_t bytes, void * stream) const override {
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)), "copy");
    }

    void fill(void * memory, uint8_t value, size_t bytes, void * stream) const override {
        check(cudaMemsetAsync(memory, value, bytes, as_stream(stream)), "fill memory");
    }

    void wait(void * stream) const override { check(cudaStreamSynchronize(as_stream(stream)), "finish its work"); }

    void attend(Kernel kernel, const Arguments & a, void * stream) const override {
        const KernelFeatures features = kernel_features();
        const AttentionKernel chosen = attention_kernel(kernel, a, features);
        allow_shared_memory(chosen);
        check(launch(chosen.function, attention_blocks(a.grid), block_threads, chosen.shared_bytes, as_stream(stream),
                     a, features.uses_pdl),
              "launch attention");
        check(launch(merge::merge_states, merge::blocks_for(a.grid), block_threads, 0, as_stream(stream), a,
                     features.uses_pdl),
              "launch the merge");
    }

    void move(const Moves & moves, void * stream) const override {
        check(
            launch(memory::move_blocks, moves.count * moves.tensor_count, memory::threads, 0, as_stream(stream), moves),
            "launch the copy");
    }

    void read(void * data, size_t bytes, void * stream) const override {
        const memory::Span span = {static_cast<memory::Bytes16 *>(data), bytes / sizeof(memory::Bytes16)};
        const auto blocks = static_cast<int>((span.count + memory::block_span - 1) / memory::block_span);
        check(launch(memory::read_all, blocks, memory::threads, 0, as_stream(stream), span), "launch the read");
    }
};

} // namespace

const Runtime & compiled_runtime() {
    static const CudaRuntime runtime;
    return runtime;
}

} // namespace ggml_paged::gpu
