#include "cpp/attention/cpu/kernels.h"

#include "cpp/common/error.h"

#include <cstdlib>
#include <string>

#ifdef GGML_PAGED_HAS_AVX2
#include <cpuid.h>
#endif

namespace ggml_paged {

// Each is cpu/kernel.cpp, compiled for that instruction set.
namespace avx512 {
extern const Kernel kernel;
}
namespace avx2 {
extern const Kernel kernel;
}
namespace neon {
extern const Kernel kernel;
}
namespace portable {
extern const Kernel kernel;
}

namespace {

std::vector<Kernel> detect_kernels() {
    std::vector<Kernel> kernels;
#ifdef GGML_PAGED_HAS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
        kernels.push_back(avx512::kernel);
    }
#elif defined(GGML_PAGED_EMULATES_AVX512)
    kernels.push_back(avx512::kernel);
#endif
#ifdef GGML_PAGED_HAS_AVX2
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
    if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        kernels.push_back(avx2::kernel);
    }
#endif
#ifdef GGML_PAGED_HAS_NEON
    kernels.push_back(neon::kernel);
#endif
    kernels.push_back(portable::kernel);
    kernels.push_back({"reference", 1, [](const Shape &) { return size_t{0}; }, nullptr, nullptr, nullptr});
    return kernels;
}

// A head of 72 suits vectors of 8 better than those of 16.
const Kernel & fastest_for(const Shape & shape) {
    for (const Kernel & kernel : available_kernels()) {
        if (kernel.run != nullptr && shape.k_dim % kernel.dim_multiple == 0 && shape.v_dim % kernel.dim_multiple == 0) {
            return kernel;
        }
    }
    return available_kernels().front();
}

} // namespace

const std::vector<Kernel> & available_kernels() {
    static const std::vector<Kernel> kernels = detect_kernels();
    return kernels;
}

const Kernel & choose_kernel(const char * name, const Shape & shape) {
    const char * wanted = name != nullptr ? name : std::getenv("GGML_PAGED_KERNEL");
    if (wanted == nullptr || *wanted == '\0' || (name == nullptr && is_cuda_kernel(wanted))) {
        return fastest_for(shape);
    }
    std::string names;
    for (const Kernel & kernel : available_kernels()) {
        if (std::string(wanted) == kernel.name) {
            return kernel;
        }
        names += (names.empty() ? "" : ", ") + std::string(kernel.name);
    }
    fail(GGML_PAGED_UNSUPPORTED, name != nullptr ? "the kernel is '" : "GGML_PAGED_KERNEL is '", wanted,
         "', but this processor can run only ", names);
}

} // namespace ggml_paged
