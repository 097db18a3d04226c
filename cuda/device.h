// Holds every use of CUDA's language extensions and of PTX. The kernels are ordinary C++ over this header.
// tests/cuda/emulator has another header of the same name, which runs them on a CPU.
#pragma once

#include "cpp/common/stopwatch.h"
#include "cuda/descriptor.h"

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#define GGML_PAGED_DEVICE __device__ __forceinline__
#define GGML_PAGED_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define GGML_PAGED_UNROLL _Pragma("unroll")
#define GGML_PAGED_ROLLED _Pragma("unroll 1")
#define GGML_PAGED_UNROLL_TWICE _Pragma("unroll 2")

namespace ggml_paged::gpu {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
constexpr bool compiles_tensor_kernel = true;
#else
constexpr bool compiles_tensor_kernel = false;
#endif

// Returns the architecture that this code was compiled for, such as 86. The GPU that runs it may be a later one.
GGML_PAGED_DEVICE constexpr int compiled_architecture() {
#ifdef __CUDA_ARCH__
    return __CUDA_ARCH__ / 10;
#else
    return 0;
#endif
}

// Returns the driver's function of this name, or null. Asking the runtime for it saves linking libcuda.
inline void * driver_function(const char * name) {
    void * function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
#else
    cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
    return function;
}

constexpr unsigned whole_warp = 0xffffffff;

inline double clock_seconds() {
    return now_in_seconds();
}

// cudaLaunchKernelEx came with CUDA 11.8, and MSVC miscompiles it before 12.3.
#if CUDART_VERSION >= 12030 || (CUDART_VERSION >= 11080 && (!defined(_MSC_VER) || defined(__clang__)))
#define GGML_PAGED_HAS_PDL
constexpr bool compiles_pdl = true;
#else
constexpr bool compiles_pdl = false;
#endif

// With `pdl` (programmatic dependent launch), the kernel may start while the previous kernel still runs. That needs
// code for sm_90 or later.
template <typename Argument>
cudaError_t launch(void (*kernel)(Argument), int blocks, int threads, size_t shared_bytes, cudaStream_t stream,
                   Argument argument, [[maybe_unused]] bool pdl = false) {
#ifdef GGML_PAGED_HAS_PDL
    if (pdl) {
        cudaLaunchAttribute attribute = {};
        attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attribute.val.programmaticStreamSerializationAllowed = 1;
        const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), shared_bytes, stream, &attribute, 1};
        return cudaLaunchKernelEx(&config, kernel, argument);
    }
#endif
    void * arguments[] = {&argument};
    return cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, shared_bytes, stream);
}

GGML_PAGED_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until it has called this, a kernel launched with PDL may write no global memory, and may read only memory that was
// filled by a copy and not by a kernel.
GGML_PAGED_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Prefetches into the L2 cache, where a later write cannot leave the line stale.
GGML_PAGED_DEVICE void prefetch(const void * line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

GGML_PAGED_DEVICE int thread_index() {
    return threadIdx.x;
}

// Returns `value`, but hides it from the optimiser. That keeps the compiler from computing whatever depends on the
// value early, and holding those results in registers.
GGML_PAGED_DEVICE int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

GGML_PAGED_DEVICE int block_index() {
    return blockIdx.x;
}

GGML_PAGED_DEVICE int block_count() {
    return gridDim.x;
}

GGML_PAGED_DEVICE char * shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

// Synchronises one warp if `Warps` is 1, and otherwise the whole thread block.
template <int Warps>
GGML_PAGED_DEVICE void barrier() {
    if constexpr (Warps == 1) {
        __syncwarp();
    } else {
        __syncthreads();
    }
}

// Returns the `value` of the warp's lane number `lane`.
template <typename T>
GGML_PAGED_DEVICE T shuffle(T value, int lane) {
    return __shfl_sync(whole_warp, value, lane);
}

GGML_PAGED_DEVICE float shuffle_xor(float value, int mask) {
    return __shfl_xor_sync(whole_warp, value, mask);
}

GGML_PAGED_DEVICE bool any_lane(bool condition) {
    return __any_sync(whole_warp, condition);
}

GGML_PAGED_DEVICE unsigned shared_address(const void * pointer) {
    return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

#if CUDART_VERSION >= 11040
#define GGML_PAGED_PREFETCH_LINE ".L2::128B"
#else
#define GGML_PAGED_PREFETCH_LINE ""
#endif

// Starts a copy from global to shared memory. Both addresses must be aligned to `Bytes`. If `present` is false, the
// copy writes zeros and reads nothing.
template <int Bytes>
GGML_PAGED_DEVICE void copy_async(void * to, const void * from, bool present) {
    const int size = present ? Bytes : 0;
    if constexpr (Bytes == 16) {
        asm volatile("cp.async.cg.shared.global" GGML_PAGED_PREFETCH_LINE
                     " [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                     "l"(from), "r"(size)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(Bytes),
                     "r"(size)
                     : "memory");
    }
}

// Closes a group of this thread's copies, which may be empty.
GGML_PAGED_DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until all but the latest `Pending` groups of this thread's copies have finished. Other threads see the data
// only after a barrier.
template <int Pending>
GGML_PAGED_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit values with ldmatrix. Lane 8m + r passes the address of row r of matrix m. Lane
// 4r + c receives, in `to[m]`, columns 2c and 2c + 1 of row r of the matrix, or of its transpose.
template <bool Transposed>
GGML_PAGED_DEVICE void load_matrices(uint32_t (&to)[4], const void * row) {
    if constexpr (Transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
    }
}

// Runs one warp's MMA (matrix multiply-accumulate) on the tensor cores: C [16 x 8] += A [16 x 16] B [16 x 8], in f16 or
// bf16 with f32 sums. With i = lane / 4 and j = 2 (lane % 4), a lane holds these fragments:
//   a  A[i][j..], A[i + 8][j..], A[i][j + 8..], A[i + 8][j + 8..]   two columns in each word
//   b  B[j..][i], B[j + 8..][i]                                     two rows in each word
//   c  C[i][j], C[i][j + 1], C[i + 8][j], C[i + 8][j + 1]
template <bool Bf16>
GGML_PAGED_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (Bf16) {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    } else {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    }
}

// Runs the same MMA in f16 with f16 sums. A lane's `c` holds C[i][j..] and C[i + 8][j..], two columns in each word.
GGML_PAGED_DEVICE void mma_in_f16(uint32_t (&c)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
                 : "+r"(c[0]), "+r"(c[1])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// wgmma is Hopper's MMA for a warp group, which here is the four warps of a thread block. It runs asynchronously,
// between begin_wgmma and wait_for_wgmma, and reads its operands from panels in shared memory.
//
// A panel is a tile with the 128-byte swizzle. It has rows of 64 values, and starts on a multiple of 1,024 bytes. The
// 16-byte chunk c of row r lies at chunk `c ^ (r % 8)`. An operand's address is that of its first value, as if there
// were no swizzle.
GGML_PAGED_DEVICE constexpr bool has_wgmma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    return true;
#else
    return false;
#endif
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define GGML_PAGED_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define GGML_PAGED_HOPPER(...)
#endif

// A thread that has written to a panel must call this before its barrier, so that wgmma sees the writes.
GGML_PAGED_DEVICE void fence_panels() {
    GGML_PAGED_HOPPER("fence.proxy.async.shared::cta;" :: : "memory");
}

// Stops the compiler from moving any use of a register across this point, because the compiler does not know that a
// running wgmma still uses that register.
GGML_PAGED_DEVICE void pin(float & value) {
    asm volatile("" : "+f"(value)::"memory");
}

GGML_PAGED_DEVICE void pin(uint32_t & value) {
    asm volatile("" : "+r"(value)::"memory");
}

template <typename T, int N>
GGML_PAGED_DEVICE void pin(T (&values)[N]) {
    GGML_PAGED_UNROLL
    for (T & value : values) {
        pin(value);
    }
}

template <typename... Registers>
GGML_PAGED_DEVICE void begin_wgmma(Registers &... registers) {
    (pin(registers), ...);
    GGML_PAGED_HOPPER("wgmma.fence.sync.aligned;" :: : "memory");
}

template <typename Registers>
GGML_PAGED_DEVICE void wait_for_wgmma(Registers & results) {
    GGML_PAGED_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory");
    GGML_PAGED_HOPPER("wgmma.wait_group.sync.aligned 0;" :: : "memory");
    pin(results);
}

GGML_PAGED_DEVICE uint64_t describe_operand(const void * panels, int offset) {
    return panel_descriptor(shared_address(panels), offset);
}

#define GGML_PAGED_WGMMA(type, operands)                                                                               \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, " \
    "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands
#define GGML_PAGED_TILE(use, c) use(c[0]), use(c[1]), use(c[2]), use(c[3])
#define GGML_PAGED_TILES(use, c)                                                                                       \
    GGML_PAGED_TILE(use, c[0]), GGML_PAGED_TILE(use, c[1]), GGML_PAGED_TILE(use, c[2]), GGML_PAGED_TILE(use, c[3]),    \
        GGML_PAGED_TILE(use, c[4]), GGML_PAGED_TILE(use, c[5]), GGML_PAGED_TILE(use, c[6]), GGML_PAGED_TILE(use, c[7])

// Starts C [64 x 64] = A [64 x 16] B [16 x 64], plus the old C if `Accumulates`. Each warp in turn holds 16 rows of C,
// as eight tiles in the layout of mma's C. A's rows and B's columns are rows of a panel.
template <bool Bf16, bool Accumulates>
GGML_PAGED_DEVICE void wgmma_from_shared(float (*c)[4], uint64_t a, uint64_t b) {
    if constexpr (Bf16 && Accumulates) {
        GGML_PAGED_HOPPER(GGML_PAGED_WGMMA("bf16", "%32, %33, 1, 1, 1, 0, 0;") : GGML_PAGED_TILES("+f", c) : "l"(a),
                          "l"(b));
    } else if constexpr (Bf16) {
        GGML_PAGED_HOPPER(GGML_PAGED_WGMMA("bf16", "%32, %33, 0, 1, 1, 0, 0;") : GGML_PAGED_TILES("=f", c) : "l"(a),
                          "l"(b));
    } else if constexpr (Accumulates) {
        GGML_PAGED_HOPPER(GGML_PAGED_WGMMA("f16", "%32, %33, 1, 1, 1, 0, 0;") : GGML_PAGED_TILES("+f", c) : "l"(a),
                          "l"(b));
    } else {
        GGML_PAGED_HOPPER(GGML_PAGED_WGMMA("f16", "%32, %33, 0, 1, 1, 0, 0;") : GGML_PAGED_TILES("=f", c) : "l"(a),
                          "l"(b));
    }
}

// Starts C += A B at the same sizes. Here each warp holds its rows of A in registers, as for mma, and B's rows are rows
// of a panel.
template <bool Bf16>
GGML_PAGED_DEVICE void wgmma_from_registers(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
    if constexpr (Bf16) {
        GGML_PAGED_HOPPER(GGML_PAGED_WGMMA("bf16", "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;") : GGML_PAGED_TILES(
                              "+f", c) : GGML_PAGED_TILE("r", a),
                          "l"(b));
    } else {
        GGML_PAGED_HOPPER(GGML_PAGED_WGMMA("f16", "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;") : GGML_PAGED_TILES(
                              "+f", c) : GGML_PAGED_TILE("r", a),
                          "l"(b));
    }
}

// Rounds two floats to f16 or bf16, and packs them into one word.
template <bool Bf16>
GGML_PAGED_DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    if constexpr (Bf16) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

// Returns (values - bias) * scale, where each word holds two f16 values.
GGML_PAGED_DEVICE uint32_t unbias_and_scale(uint32_t values, uint32_t bias, uint32_t scale) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(values) : "r"(bias));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(values) : "r"(scale));
    return values;
}

// Byte i of the result is the byte of `high:low` that digit i of the hexadecimal `selector` names, from 0 to 7.
GGML_PAGED_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    return __byte_perm(low, high, selector);
}

GGML_PAGED_DEVICE float from_f16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

GGML_PAGED_DEVICE float from_bf16(uint16_t bits) {
    return __uint_as_float(static_cast<uint32_t>(bits) << 16);
}

// power_of_2 and reciprocal are accurate to about 2 units in the last place.
GGML_PAGED_DEVICE float power_of_2(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

GGML_PAGED_DEVICE float reciprocal(float value) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

} // namespace ggml_paged::gpu
