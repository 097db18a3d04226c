// Run-time dispatch: which instruction sets (ISAs) this CPU runs, and how to reach the code compiled for each of them.
#pragma once

#include "ggml_paged/common.h"

#include <algorithm>
#include <string_view>
#include <vector>

namespace ggml_paged {

enum class Isa : uint8_t { avx512_vnni, avx512, avx_vnni, avx2, neon, portable };

// Users give these names in GGML_PAGED_MATMUL, and exact mode's store keys hold them, so they must not change.
GGML_PAGED_API const char * name_of(Isa isa);

// `isa` must be one that the build has compiled code for.
GGML_PAGED_API bool cpu_runs(Isa isa);

// The code that one source file gives when it is compiled for one instruction set.
template <typename Code>
struct IsaBuild {
    Isa isa;
    const Code * code;
};

} // namespace ggml_paged

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names
// clang-format off

// Applies a macro to each instruction set, fastest first.
#define GGML_PAGED_FOR_EACH_ISA(APPLY, a, b)                                                                           \
    APPLY(avx512_vnni, a, b) APPLY(avx512, a, b) APPLY(avx_vnni, a, b) APPLY(avx2, a, b) APPLY(neon, a, b)             \
    APPLY(portable, a, b)

#define GGML_PAGED_DECLARE_BUILD(isa, Code, name) namespace isa { extern const Code name; }
#define GGML_PAGED_LIST_BUILD(isa, isas, name)                                                                         \
    {Isa::isa, std::string_view(isas).find("," #isa ",") != std::string_view::npos ? &isa::name : nullptr},

// A source file that is compiled for several instruction sets defines a constant `name` in each set's namespace. This
// macro defines name_builds(), which returns those that this CPU runs, fastest first. `isas` says which sets the file
// was compiled for: it is GGML_PAGED_FLOAT_ISAS or GGML_PAGED_INT8_ISAS, from cmake/isas.cmake.
#define GGML_PAGED_DISPATCH(isas, Code, name)                                                                          \
    GGML_PAGED_FOR_EACH_ISA(GGML_PAGED_DECLARE_BUILD, Code, name)                                                      \
    std::vector<IsaBuild<Code>> name##_builds() {                                                                      \
        static constexpr IsaBuild<Code> all[] = {GGML_PAGED_FOR_EACH_ISA(GGML_PAGED_LIST_BUILD, isas, name)};          \
        std::vector<IsaBuild<Code>> builds;                                                                            \
        std::copy_if(std::begin(all), std::end(all), std::back_inserter(builds),                                       \
                     [](const IsaBuild<Code> & build) { return build.code != nullptr && cpu_runs(build.isa); });       \
        return builds;                                                                                                 \
    }

// clang-format on
// NOLINTEND(bugprone-macro-parentheses)
