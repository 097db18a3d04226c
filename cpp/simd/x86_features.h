// Asks an x86-64 processor which extensions it has. An extension counts only if the system also saves its registers.
#pragma once

#include <array>
#include <cstdint>

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

namespace ggml_paged {

struct X86Features {
    bool avx2;   // with FMA and F16C
    bool avx512; // F and BW
    bool avx_vnni;
    bool avx512_vnni;
};

// Returns eax, ebx, ecx and edx.
inline std::array<uint32_t, 4> cpuid(int leaf, int subleaf) {
    std::array<uint32_t, 4> result{};
#ifdef _MSC_VER
    __cpuidex(reinterpret_cast<int *>(result.data()), leaf, subleaf);
#else
    __cpuid_count(leaf, subleaf, result[0], result[1], result[2], result[3]);
#endif
    return result;
}

// Returns XCR0, which has a bit for each set of registers that the system saves.
inline uint32_t saved_registers() {
#if defined(_MSC_VER) && !defined(__clang__)
    return static_cast<uint32_t>(_xgetbv(0));
#else
    uint32_t low = 0;
    uint32_t high = 0;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

inline X86Features x86_features() {
    const auto has = [](uint32_t word, uint32_t bits) { return (word & bits) == bits; };
    constexpr uint32_t fma_xgetbv_avx_f16c = 1U << 12 | 1U << 27 | 1U << 28 | 1U << 29;
    constexpr uint32_t ymm_registers = 0x06;
    constexpr uint32_t zmm_registers = 0xe6;
    if (cpuid(0, 0)[0] < 7 || !has(cpuid(1, 0)[2], fma_xgetbv_avx_f16c)) {
        return {};
    }
    const std::array<uint32_t, 4> extended = cpuid(7, 0);
    X86Features features{};
    features.avx2 = has(saved_registers(), ymm_registers) && has(extended[1], 1U << 5);
    features.avx512 = features.avx2 && has(saved_registers(), zmm_registers) && has(extended[1], 1U << 16 | 1U << 30);
    features.avx_vnni = features.avx2 && extended[0] >= 1 && has(cpuid(7, 1)[0], 1U << 4);
    features.avx512_vnni = features.avx512 && has(extended[2], 1U << 11);
    return features;
}

} // namespace ggml_paged
