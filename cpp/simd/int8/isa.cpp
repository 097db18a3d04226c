#include "cpp/simd/int8/isa.h"

#ifdef GGML_PAGED_HAS_AVX512_VNNI
#include "cpp/simd/x86_features.h"
#endif

namespace ggml_paged {
namespace {

std::vector<Int8Isa> detect_int8_isas() {
    std::vector<Int8Isa> isas;
#ifdef GGML_PAGED_HAS_AVX512_VNNI
    const X86Features features = x86_features();
    if (features.avx512_vnni) {
        isas.push_back(Int8Isa::avx512_vnni);
    }
    if (features.avx512) {
        isas.push_back(Int8Isa::avx512);
    }
#ifdef GGML_PAGED_HAS_AVX_VNNI
    if (features.avx_vnni) {
        isas.push_back(Int8Isa::avx_vnni);
    }
#endif
    if (features.avx2) {
        isas.push_back(Int8Isa::avx2);
    }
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
