// The hints that GCC and Clang take beyond standard C++, and what stands in for each on other compilers, such as MSVC.
#pragma once

#ifndef GGML_PAGED_GNU // A test sets this to 0, to compile the standard forms with GCC.
#if defined(__GNUC__) || defined(__clang__)
#define GGML_PAGED_GNU 1
#else
#define GGML_PAGED_GNU 0
#endif
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): some arguments are types and names
#if GGML_PAGED_GNU

// An array of vectors stays in registers only if the loops over it are unrolled.
#define GGML_PAGED_UNROLL _Pragma("GCC unroll 32")

// Unrolling an inner loop twice keeps its counter from taking issue slots from the arithmetic.
#define GGML_PAGED_UNROLL_TWICE _Pragma("GCC unroll 2")

#define GGML_PAGED_NO_UNROLL _Pragma("GCC unroll 1")

#define GGML_PAGED_INLINE __attribute__((always_inline)) inline

// A loop that needs every register goes in a function that is not inlined.
#define GGML_PAGED_NOINLINE __attribute__((noinline))

// This inlines all that a function calls, lambdas included, however large the function grows.
#define GGML_PAGED_FLATTEN __attribute__((flatten))

// This declares an array that is filled in a vector register, so that a wide load need not wait for narrow stores.
#define GGML_PAGED_REGISTER_ARRAY(Type, name, count) Type name __attribute__((vector_size((count) * sizeof(Type))))

// This keeps a value in a register of the kind that the assembler's `constraint` names.
#define GGML_PAGED_PIN(value, constraint) __asm__("" : constraint(value))

#define GGML_PAGED_PREFETCH(address) __builtin_prefetch(address)
#define GGML_PAGED_PREFETCH_TO_L2(address) __builtin_prefetch(address, 0, 2)
#define GGML_PAGED_UNLIKELY(condition) (__builtin_expect(condition, 0) != 0)
#define GGML_PAGED_UNREACHABLE() __builtin_unreachable()

#else

#include <cstdlib>

#define GGML_PAGED_UNROLL
#define GGML_PAGED_UNROLL_TWICE
#define GGML_PAGED_NO_UNROLL
#define GGML_PAGED_FLATTEN
#define GGML_PAGED_REGISTER_ARRAY(Type, name, count) Type name[count]
#define GGML_PAGED_PIN(value, constraint) static_cast<void>(value)
#define GGML_PAGED_UNLIKELY(condition) (condition)
#define GGML_PAGED_UNREACHABLE() std::abort()

#ifdef _MSC_VER
#define GGML_PAGED_INLINE __forceinline
#define GGML_PAGED_NOINLINE __declspec(noinline)
#else
#define GGML_PAGED_INLINE inline
#define GGML_PAGED_NOINLINE
#endif

#ifdef _M_X64
#include <xmmintrin.h>
#define GGML_PAGED_PREFETCH(address) _mm_prefetch(reinterpret_cast<const char *>(address), _MM_HINT_T0)
#define GGML_PAGED_PREFETCH_TO_L2(address) _mm_prefetch(reinterpret_cast<const char *>(address), _MM_HINT_T1)
#else
#define GGML_PAGED_PREFETCH(address) static_cast<void>(address)
#define GGML_PAGED_PREFETCH_TO_L2(address) static_cast<void>(address)
#endif

#endif
// NOLINTEND(bugprone-macro-parentheses)
