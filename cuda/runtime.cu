// The launches, and the few calls of CUDA's runtime that the library needs.
#include "cuda/runtime.h"

#include "cpp/common/error.h"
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
        cudaGetLastError(); // or a later call would report it again
        fail(error == cudaErrorMemoryAllocation ? GGML_PAGED_OUT_OF_MEMORY : status, "CUDA could not ", action, ": ",
             cudaGetErrorString(error));
    }
}

cudaStream_t as_stream(void * stream) {
    return static_cast<cudaStream_t>(stream);
}

// What this build's code can do on the current card.
struct Code {
    bool runs_tensor_kernel;
    bool may_group; // it does if it was built for sm_90a, which CUDA does not tell from sm_90
    bool starts_early;
};

Code code_for_card() {
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, tensor::attend<64>),
          "load the kernels, so CMAKE_CUDA_ARCHITECTURES may lack this card", GGML_PAGED_UNSUPPORTED);
    static const bool overlap_is_off = [] {
        const char * value = std::getenv("GGML_CUDA_PDL"); // ggml-cuda's switch
        return value != nullptr && std::string_view(value) == "0";
    }();
    return {code.ptxVersion >= 80, code.ptxVersion == 90 && code.binaryVersion == 90,
            code.ptxVersion >= 90 && !overlap_is_off};
}

// The limit is raised to a constant, because threads that launch at once share it.
void launch_attention(void (*kernel)(Arguments), size_t shared_bytes, int most_shared_bytes, const Arguments & a,
                      Code code, void * stream) {
    constexpr size_t default_limit = 48 << 10;
    if (shared_bytes > default_limit) {
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes),
              "give the kernel its shared memory");
    }
    const int blocks = a.grid.lanes * a.grid.kv_heads * a.grid.slices;
    check(launch(kernel, blocks, block_threads, shared_bytes, as_stream(stream), a, code.starts_early),
          "launch attention");
}

template <int Dim>
void launch_tensor(const Arguments & a, Code code, void * stream) {
    launch_attention(tensor::attend<Dim>, tensor::shared_bytes<Dim>(a, code.may_group),
                     code.may_group ? tensor::most_grouped_bytes : tensor::most_shared_bytes, a, code, stream);
}

class CudaRuntime final : public Runtime {
public:
    int32_t cards() const override {
        int count = 0;
        check(cudaGetDeviceCount(&count), "find a card", GGML_PAGED_UNSUPPORTED);
        return count;
    }

    int32_t device_at(const char * pci_bus_id) const override {
        int card = 0;
        check(cudaDeviceGetByPCIBusId(&card, pci_bus_id), "find the card", GGML_PAGED_UNSUPPORTED);
        return card;
    }

    int32_t current_device() const override {
        int card = 0;
        check(cudaGetDevice(&card), "name the current card");
        return card;
    }

    void select_card(int32_t card) const override { check(cudaSetDevice(card), "select the card"); }

    Card describe() const override {
        cudaDeviceProp properties;
        check(cudaGetDeviceProperties(&properties, current_device()), "describe the card");
        return {properties.name, properties.multiProcessorCount, code_for_card().runs_tensor_kernel};
    }

    void * allocate(size_t bytes) const override {
        void * memory = nullptr;
        check(cudaMalloc(&memory, bytes), ("allocate " + std::to_string(bytes) + " bytes on the card").c_str());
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

    void wait(void * stream) const override { check(cudaStreamSynchronize(as_stream(stream)), "finish its work"); }

    void attend(Kernel kernel, const Arguments & a, void * stream) const override {
        const Code code = code_for_card();
        const int dim = std::max(a.k.dim, a.v.dim);
        if (kernel == Kernel::plain) {
            launch_attention(plain::attend, plain::shared_bytes(a), plain::most_shared_bytes, a, code, stream);
        } else if (dim <= 64) {
            launch_tensor<64>(a, code, stream);
        } else if (dim <= 128) {
            launch_tensor<128>(a, code, stream);
        } else {
            launch_tensor<256>(a, code, stream);
        }
        check(launch(merge::merge_states, merge::blocks_for(a.grid), block_threads, 0, as_stream(stream), a,
                     code.starts_early),
              "launch the merge");
    }

    void move(const Moves & moves, void * stream) const override {
        check(
            launch(memory::move_blocks, moves.count * moves.tensor_count, memory::threads, 0, as_stream(stream), moves),
            "launch the copy");
    }

    void read(void * data, size_t bytes, void * stream) const override {
        const memory::Span span = {static_cast<memory::Wide *>(data), bytes / sizeof(memory::Wide)};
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
