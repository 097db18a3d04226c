#include "cpp/simd/isa.h"

#include <array>

#if defined(GGML_PAGED_IS_X86_64) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(GGML_PAGED_IS_X86_64)
#include <cpuid.h>
#endif

namespace ggml_paged {

const char * name_of(Isa isa) {
    constexpr const char * names[] = {"avx512-vnni", "avx512", "avx-vnni", "avx2", "neon", "portable"};
    return names[static_cast<int>(isa)];
}

#ifdef GGML_PAGED_IS_X86_64
namespace {

// Returns eax, ebx, ecx and edx.
std::array<uint32_t, 4> cpuid(int leaf, int subleaf) {
    std::array<uint32_t, 4> result{};
#ifdef _MSC_VER
    __cpuidex(reinterpret_cast<int *>(result.data()), leaf, subleaf);
#else
    __cpuid_count(leaf, subleaf, result[0], result[1], result[2], result[3]);
#endif
    return result;
}

// Returns XCR0, which has a bit for each set of registers that the system saves.
uint32_t saved_registers() {
#if defined(_MSC_VER) && !defined(__clang__)
    return static_cast<uint32_t>(_xgetbv(0));
#else
    uint32_t low = 0;
    uint32_t high = 0;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

// Says for each x86 set, in the order of Isa, whether the CPU has it and the system saves its registers. Our AVX2
// includes FMA and F16C, and our AVX-512 is F and BW.
std::array<bool, 4> x86_features() {
    const auto has = [](uint32_t word, uint32_t bits) { return (word & bits) == bits; };
    constexpr uint32_t fma_xgetbv_avx_f16c = 1U << 12 | 1U << 27 | 1U << 28 | 1U << 29;
    constexpr uint32_t ymm_registers = 0x06;
    constexpr uint32_t zmm_registers = 0xe6;
    if (cpuid(0, 0)[0] < 7 || !has(cpuid(1, 0)[2], fma_xgetbv_avx_f16c)) {
        return {};
    }
    const std::array<uint32_t, 4> extended = cpuid(7, 0);
    const bool avx2 = has(saved_registers(), ymm_registers) && has(extended[1], 1U << 5);
    const bool avx_vnni = avx2 && extended[0] >= 1 && has(cpuid(7, 1)[0], 1U << 4);
    const bool avx512 = avx2 && has(saved_registers(), zmm_registers) && has(extended[1], 1U << 16 | 1U << 30);
    const bool avx512_vnni = avx512 && has(extended[2], 1U << 11);
    return {avx512_vnni, avx512, avx_vnni, avx2};
}

} // namespace

bool cpu_runs(Isa isa) {
    static const std::array<bool, 4> features = x86_features();
    return isa == Isa::portable || features.at(static_cast<size_t>(isa));
}
#else
bool cpu_runs(Isa /*isa*/) {
    return true; // Every 64-bit Arm CPU has NEON.
}
#endif

} // namespace ggml_paged
