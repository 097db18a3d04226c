#include "cpp/simd/isa.h"

#ifdef GGML_PAGED_HAS_AVX2
#include "cpp/simd/x86_features.h"
#endif

namespace ggml_paged {
namespace {

std::vector<Isa> detect_isas() {
    std::vector<Isa> isas;
#ifdef GGML_PAGED_EMULATES_AVX512 // A test builds it with SIMDe, which runs on any CPU.
    isas.push_back(Isa::avx512);
#elif defined(GGML_PAGED_HAS_AVX512)
    if (x86_features().avx512) {
        isas.push_back(Isa::avx512);
    }
#endif
#ifdef GGML_PAGED_HAS_AVX2
    if (x86_features().avx2) {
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
