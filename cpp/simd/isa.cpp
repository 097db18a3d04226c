#include "cpp/simd/isa.h"

#ifdef GGML_PAGED_HAS_AVX2
#include <cpuid.h>
#endif

namespace ggml_paged {
namespace {

std::vector<Isa> detect_isas() {
    std::vector<Isa> isas;
#ifdef GGML_PAGED_EMULATES_AVX512 // A test builds it with SIMDe, which runs on any CPU.
    isas.push_back(Isa::avx512);
#elif defined(GGML_PAGED_HAS_AVX512)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
        isas.push_back(Isa::avx512);
    }
#endif
#ifdef GGML_PAGED_HAS_AVX2
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
    if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        isas.push_back(Isa::avx2);
    }
#endif
#ifdef GGML_PAGED_HAS_NEON
    isas.push_back(Isa::neon);
#endif
    isas.push_back(Isa::portable);
    return isas;
}

} // namespace

const std::vector<Isa> & supported_isas() {
    static const std::vector<Isa> isas = detect_isas();
    return isas;
}

} // namespace ggml_paged
