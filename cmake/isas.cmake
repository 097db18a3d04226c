# Compiles the CPU kernels for every instruction set of the target's family, whatever ggml is compiled for.

include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)

# The compiler is asked for the family, because CMAKE_SYSTEM_PROCESSOR names the host's in many cross builds.
function(ggml_paged_check_target condition result)
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    check_cxx_source_compiles("#if !(${condition})\n#error\n#endif\nint matches;" ${result})
endfunction()

ggml_paged_check_target("(defined(__x86_64__) || defined(_M_X64)) && !defined(_M_ARM64EC)" GGML_PAGED_IS_X86_64)
ggml_paged_check_target("defined(__aarch64__)" GGML_PAGED_IS_ARM64)

# Exact mode needs the decode and prefill loops to round alike, so the compiler must not fuse multiply-adds.
if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    set(kernel_flags /fp:precise /Zc:lambda)
elseif(MSVC)
    set(kernel_flags /clang:-ffp-contract=off)
else()
    set(kernel_flags -ffp-contract=off)
endif()

# `isas` lists the instruction sets of this CPU family, and `<isa>_flags` holds the compiler flags of each.
set(isas portable)
if(GGML_PAGED_IS_X86_64)
    list(APPEND isas avx2 avx512 avx512_vnni)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
        set(avx2_flags /arch:AVX2)
        set(avx512_flags /arch:AVX512)
        set(avx512_vnni_flags /arch:AVX512)
    else()
        set(avx2_flags -mavx2 -mfma -mf16c)
        if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
            # On Windows, GCC spills wide vectors with aligned moves to a stack that it does not align for them.
            list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
        endif()
        set(avx_vnni_flags ${avx2_flags} -mavxvnni)
        set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw)
        set(avx512_vnni_flags ${avx512_flags} -mavx512vnni)
        check_cxx_compiler_flag(-mavxvnni GGML_PAGED_COMPILES_AVX_VNNI)
        if(GGML_PAGED_COMPILES_AVX_VNNI)
            list(APPEND isas avx_vnni)
        endif()
    endif()
elseif(GGML_PAGED_IS_ARM64)
    list(APPEND isas neon)
endif()

# Compiles the sources that follow `objects` once for each instruction set that has a header in cpp/simd, or with the
# word INT8 in cpp/simd/int8, and appends the results to the list named `objects`. It names those sets to `target` in
# the macro GGML_PAGED_FLOAT_ISAS or GGML_PAGED_INT8_ISAS, as ",portable,avx2,", for the dispatch in cpp/simd/isa.h.
function(ggml_paged_compile_for_each_isa target objects)
    cmake_parse_arguments(PARSE_ARGV 2 arg INT8 "" "")
    set(kind FLOAT)
    set(headers simd)
    if(arg_INT8)
        set(kind INT8)
        set(headers simd/int8)
    endif()
    set(compiled ,)
    foreach(isa ${isas})
        if(NOT EXISTS ${PROJECT_SOURCE_DIR}/cpp/${headers}/${isa}.h)
            continue()
        endif()
        string(REPLACE / - library ${target}-${headers}-${isa})
        add_library(${library} OBJECT ${arg_UNPARSED_ARGUMENTS})
        target_include_directories(${library} PRIVATE ${PROJECT_SOURCE_DIR})
        target_link_libraries(${library} PRIVATE ${ggml_libraries})
        target_compile_definitions(${library} PRIVATE
            GGML_PAGED_ISA=${isa} GGML_PAGED_SIMD_HEADER="cpp/${headers}/${isa}.h")
        target_compile_options(${library} PRIVATE ${${isa}_flags} ${kernel_flags})
        list(APPEND ${objects} $<TARGET_OBJECTS:${library}>)
        string(APPEND compiled ${isa},)
    endforeach()
    target_compile_definitions(${target} PRIVATE
        GGML_PAGED_${kind}_ISAS="${compiled}" $<$<BOOL:${GGML_PAGED_IS_X86_64}>:GGML_PAGED_IS_X86_64>)
    set(${objects} ${${objects}} PARENT_SCOPE)
endfunction()
