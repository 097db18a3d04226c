#include "cpp/attention/cpu/kernels.h"

#include "cpp/attention/kernel_names.h"
#include "cpp/common/error.h"
#include "cpp/simd/isa.h"
#include "ggml_paged/attention.h"

#include <cstdlib>
#include <string>

namespace ggml_paged {

GGML_PAGED_DISPATCH(GGML_PAGED_FLOAT_ISAS, Kernel, kernel)

namespace {

std::vector<Kernel> list_kernels() {
    std::vector<Kernel> kernels;
    for (const auto & [isa, kernel] : kernel_builds()) {
        kernels.push_back(*kernel);
        kernels.back().name = name_of(isa);
    }
    kernels.push_back({"reference", 1, [](const Shape &) { return size_t{0}; }, nullptr, nullptr});
    return kernels;
}

// The widest vectors are not always the fastest: a head of 72 values divides into vectors of 8, but not of 16.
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
    static const std::vector<Kernel> kernels = list_kernels();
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
         "', but this CPU can run only ", names);
}

} // namespace ggml_paged

const char * ggml_paged_kernel_name(int32_t index) {
    const char * name = nullptr;
    ggml_paged::guard([&] {
        const auto & kernels = ggml_paged::available_kernels();
        if (index >= 0 && static_cast<size_t>(index) < kernels.size()) {
            name = kernels[index].name;
        }
    });
    return name;
}
