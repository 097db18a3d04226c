// The CPU's version of cuda/device.h, which documents each function.
#pragma once

#include "driver.h"
#include "faults.h"
#include "virtual_memory.h"
#include "warp.h"
#include "wgmma.h"

#include <ggml.h>

#include <cfloat>
#include <cmath>
#include <cstring>

#define GGML_PAGED_DEVICE inline
#define GGML_PAGED_KERNEL(threads, blocks) inline
#define GGML_PAGED_UNROLL
#define GGML_PAGED_ROLLED
#define GGML_PAGED_UNROLL_TWICE

namespace ggml_paged::gpu {

constexpr bool compiles_tensor_kernel = true;
constexpr bool compiles_pdl = true;

template <typename Argument>
cudaError_t launch(void (*kernel)(Argument), int blocks, int threads, size_t shared_bytes, cudaStream_t stream,
                   const Argument & argument, bool /* pdl */ = false) {
    return emulator::launch(
        reinterpret_cast<const void *>(kernel), [=] { kernel(argument); }, [=] { emulator::after_kernel(argument); },
        blocks, threads, shared_bytes, stream);
}

inline double clock_seconds() {
    return emulator::seconds_spent();
}

// The emulator ends each kernel before it starts the next, so PDL has nothing to do.
inline void let_next_kernel_start() {}
inline void wait_for_earlier_kernels() {}

// The read lets a sanitizer see the address.
inline void prefetch(const void * line) {
    [[maybe_unused]] const char byte = *static_cast<const volatile char *>(line);
}

inline int thread_index() {
    return emulator::position.thread;
}

inline int opaque(int value) {
    return value;
}

inline int block_index() {
    return emulator::position.block;
}

inline int block_count() {
    return emulator::position.blocks;
}

inline char * shared_memory() {
    return emulator::position.shared;
}

template <int Warps>
void barrier(const char * file = __builtin_FILE(), int line = __builtin_LINE()) {
    (Warps == 1 ? emulator::warp_barrier : emulator::block_barrier)({file, line});
}

template <typename T>
T shuffle(T value, int lane) {
    static_assert(sizeof(T) == sizeof(uint32_t));
    emulator::Shuffle operands = {0, lane, 0};
    std::memcpy(&operands.value, &value, sizeof(T));
    emulator::run_in_warp(emulator::shuffle, &operands);
    std::memcpy(&value, &operands.result, sizeof(T));
    return value;
}

inline float shuffle_xor(float value, int mask) {
    return shuffle(value, thread_index() ^ mask);
}

inline bool any_lane(bool condition) {
    emulator::run_in_warp(emulator::vote_any, &condition);
    return condition;
}

template <int Bytes>
void copy_async(void * to, const void * from, bool present) {
    emulator::start_copy(to, from, Bytes, present);
}

using emulator::commit_copies;

template <int Pending>
void wait_for_copies(const char * file = __builtin_FILE(), int line = __builtin_LINE()) {
    emulator::wait_for_copies(Pending, {file, line});
}

template <bool Transposed>
void load_matrices(uint32_t (&to)[4], const void * row) {
    emulator::check_shared(row, 16);
    emulator::MatrixLoad operands = {row, to};
    emulator::run_in_warp(Transposed ? emulator::load_matrices_transposed : emulator::load_matrices, &operands);
}

template <bool Bf16>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::Mma operands = {c, a, {b0, b1}};
    emulator::count_in_warp(emulator::Work::mma);
    emulator::run_in_warp(Bf16 ? emulator::mma_bf16 : emulator::mma_f16, &operands);
}

// The tensor cores add the 16 products and C at a higher precision, and round the result to the nearest f16.
inline void mma_in_f16(uint32_t (&c)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    float sums[4];
    for (int i = 0; i < 4; ++i) {
        sums[i] = ggml_fp16_to_fp32(c[i / 2] >> i % 2 * 16);
    }
    emulator::Mma operands = {sums, a, {b0, b1}};
    emulator::count_in_warp(emulator::Work::mma_in_f16);
    emulator::run_in_warp(emulator::mma_f16, &operands);
    for (int i = 0; i < 2; ++i) {
        c[i] = ggml_fp32_to_fp16(sums[2 * i]) | uint32_t{ggml_fp32_to_fp16(sums[2 * i + 1])} << 16;
    }
}

inline int compiled_architecture() {
    return emulator::current_device().architecture;
}

using emulator::driver_function;

inline bool has_wgmma() {
    return emulator::current_device().architecture == 90;
}

inline void fence_panels() {}

template <typename... Registers>
void begin_wgmma(Registers &...) {}

template <typename Registers>
void wait_for_wgmma(Registers &, const char * file = __builtin_FILE(), int line = __builtin_LINE()) {
    emulator::wait_for_wgmma({file, line});
}

inline uint64_t describe_operand(const void * panels, int offset) {
    return static_cast<const char *>(panels) - shared_memory() + offset;
}

template <bool Bf16, bool Accumulates>
void wgmma_from_shared(float (*c)[4], uint64_t a, uint64_t b) {
    emulator::start_wgmma({c, Bf16, Accumulates, nullptr, a, b});
}

template <bool Bf16>
void wgmma_from_registers(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
    emulator::start_wgmma({c, Bf16, true, a, 0, b});
}

template <bool Bf16>
uint32_t pack(float low, float high) {
    const auto bits = [](float value) -> uint32_t {
        return Bf16 ? ggml_fp32_to_bf16(value).bits : ggml_fp32_to_fp16(value);
    };
    return bits(low) | bits(high) << 16;
}

inline float from_f16(uint16_t bits) {
    return ggml_fp16_to_fp32(bits);
}

inline float from_bf16(uint16_t bits) {
    return ggml_bf16_to_fp32({bits});
}

inline uint32_t unbias_and_scale(uint32_t values, uint32_t bias, uint32_t scale) {
    const auto half = [&](int shift) {
        const float level = from_f16(ggml_fp32_to_fp16(from_f16(values >> shift) - from_f16(bias >> shift)));
        return level * from_f16(scale >> shift);
    };
    return pack<false>(half(0), half(16));
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    const uint64_t bytes = uint64_t{high} << 32 | low;
    uint32_t picked = 0;
    for (int i = 0; i < 4; ++i) {
        picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    }
    return picked;
}

// The GPU flushes a subnormal result to zero, here and in reciprocal.
inline float power_of_2(float exponent) {
    const float power = std::exp2(exponent);
    return power < FLT_MIN ? 0 : power;
}

inline float reciprocal(float value) {
    const float result = 1 / value;
    return std::abs(result) < FLT_MIN ? 0 : result;
}

} // namespace ggml_paged::gpu
