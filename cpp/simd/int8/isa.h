// Run-time dispatch for code that multiplies 8-bit integers, which has more instruction sets than float code has.
#pragma once

#include "ggml_paged/common.h"

#include <vector>

namespace ggml_paged {

enum class Int8Isa : uint8_t { avx512_vnni, avx512, avx_vnni, avx2 };

// Returns the instruction sets that the build includes and this CPU runs, fastest first. There are none except on x86.
GGML_PAGED_API const std::vector<Int8Isa> & supported_int8_isas();

// The names are part of a store's key in exact mode, so they must not change.
GGML_PAGED_API const char * name_of(Int8Isa isa);

} // namespace ggml_paged

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names

// An x86 build has all four sets, except that an older compiler lacks AVX-VNNI.
#ifdef GGML_PAGED_HAS_AVX512_VNNI
#define GGML_PAGED_IF_INT8(address) address
#else
#define GGML_PAGED_IF_INT8(address) nullptr
#endif

#ifdef GGML_PAGED_HAS_AVX_VNNI
#define GGML_PAGED_IF_AVX_VNNI(address) address
#else
#define GGML_PAGED_IF_AVX_VNNI(address) nullptr
#endif

// This is GGML_PAGED_DISPATCH of cpp/simd/isa.h, for an Int8Isa.
// clang-format off
#define GGML_PAGED_DISPATCH_INT8(Type, name)                                                                           \
    namespace avx512_vnni { extern const Type name; }                                                                  \
    namespace avx512 { extern const Type name; }                                                                       \
    namespace avx_vnni { extern const Type name; }                                                                     \
    namespace avx2 { extern const Type name; }                                                                         \
    namespace {                                                                                                        \
    const Type & name##_for(Int8Isa isa) {                                                                             \
        const Type * const by_isa[] = {GGML_PAGED_IF_INT8(&avx512_vnni::name), GGML_PAGED_IF_INT8(&avx512::name),      \
                                       GGML_PAGED_IF_AVX_VNNI(&avx_vnni::name), GGML_PAGED_IF_INT8(&avx2::name)};      \
        return *by_isa[static_cast<int>(isa)];                                                                         \
    }                                                                                                                  \
    }
// clang-format on

// NOLINTEND(bugprone-macro-parentheses)
