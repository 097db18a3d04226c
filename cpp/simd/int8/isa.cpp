#include "cpp/simd/int8/isa.h"

#include "cpp/simd/isa.h"

#include <algorithm>

#ifdef GGML_PAGED_HAS_AVX512_VNNI
#include <cpuid.h>
#endif

namespace ggml_paged {
namespace {

std::vector<Int8Isa> detect_int8_isas() {
    std::vector<Int8Isa> isas;
#ifdef GGML_PAGED_HAS_AVX512_VNNI
    const auto runs = [](Isa isa) { return std::count(supported_isas().begin(), supported_isas().end(), isa) > 0; };
    if (!runs(Isa::avx2)) {
        return isas;
    }
    if (runs(Isa::avx512) && __builtin_cpu_supports("avx512vnni")) {
        isas.push_back(Int8Isa::avx512_vnni);
    }
    if (runs(Isa::avx512)) {
        isas.push_back(Int8Isa::avx512);
    }
#ifdef GGML_PAGED_HAS_AVX_VNNI
    constexpr unsigned avx_vnni_bit = 1U << 4;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & avx_vnni_bit) != 0) {
        isas.push_back(Int8Isa::avx_vnni);
    }
#endif
    isas.push_back(Int8Isa::avx2);
#endif
    return isas;
}

} // namespace

const std::vector<Int8Isa> & supported_int8_isas() {
    static const std::vector<Int8Isa> isas = detect_int8_isas();
    return isas;
}

const char * name_of(Int8Isa isa) {
    constexpr const char * names[] = {"avx512-vnni", "avx512", "avx-vnni", "avx2"};
    return names[static_cast<int>(isa)];
}

} // namespace ggml_paged
