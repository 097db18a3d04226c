// Run-time dispatch: which instruction sets (ISAs) this CPU runs, and how to reach the code compiled for one of them.
#pragma once

#include "ggml_paged/common.h"

#include <vector>

namespace ggml_paged {

enum class Isa : uint8_t { avx512, avx2, neon, portable };

// Returns the instruction sets that the build includes and this CPU runs, fastest first. The last is Isa::portable.
GGML_PAGED_API const std::vector<Isa> & supported_isas();

} // namespace ggml_paged

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names

// ggml_paged_compile_for_each_isa, in cmake/isas.cmake, defines GGML_PAGED_HAS_... for each set that it compiles.
#ifdef GGML_PAGED_HAS_AVX512
#define GGML_PAGED_IF_AVX512(address) address
#else
#define GGML_PAGED_IF_AVX512(address) nullptr
#endif

#ifdef GGML_PAGED_HAS_AVX2
#define GGML_PAGED_IF_AVX2(address) address
#else
#define GGML_PAGED_IF_AVX2(address) nullptr
#endif

#ifdef GGML_PAGED_HAS_NEON
#define GGML_PAGED_IF_NEON(address) address
#else
#define GGML_PAGED_IF_NEON(address) nullptr
#endif

// A source file that is compiled for each instruction set defines a constant `name` in that set's namespace. This macro
// defines `const Type & name_for(Isa)`, which returns the constant for one of supported_isas().
// clang-format off
#define GGML_PAGED_DISPATCH(Type, name)                                                                                \
    namespace avx512 { extern const Type name; }                                                                       \
    namespace avx2 { extern const Type name; }                                                                         \
    namespace neon { extern const Type name; }                                                                         \
    namespace portable { extern const Type name; }                                                                     \
    namespace {                                                                                                        \
    const Type & name##_for(Isa isa) {                                                                                 \
        const Type * const by_isa[] = {GGML_PAGED_IF_AVX512(&avx512::name), GGML_PAGED_IF_AVX2(&avx2::name),           \
                                       GGML_PAGED_IF_NEON(&neon::name), &portable::name};                              \
        return *by_isa[static_cast<int>(isa)];                                                                         \
    }                                                                                                                  \
    }
// clang-format on

// NOLINTEND(bugprone-macro-parentheses)
