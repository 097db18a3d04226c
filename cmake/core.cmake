# Builds the core (the attention op, the matmul kernel, the cache and the scheduler) as objects that a library takes in
# with ggml_paged_add_core_to. The core needs ggml, but not llama.cpp.

# The settings from here on apply only to our code.
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wpedantic>")

find_package(Threads REQUIRED)
if(TARGET ggml)
    set(ggml_libraries ggml)
else()
    set(ggml_libraries ggml::ggml ggml::ggml-base)
endif()

# `isas` lists the instruction sets of this CPU family, and `int8_isas` those for which there are 8-bit matmul kernels.
# `<isa>_flags` holds the compiler flags of each.
set(isas portable)
set(int8_isas)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    list(APPEND isas avx2 avx512)
    list(APPEND int8_isas avx2 avx512 avx512_vnni)
    set(avx2_flags -mavx2 -mfma -mf16c)
    set(avx_vnni_flags ${avx2_flags} -mavxvnni)
    set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw)
    set(avx512_vnni_flags ${avx512_flags} -mavx512vnni)
    include(CheckCXXCompilerFlag)
    check_cxx_compiler_flag(-mavxvnni GGML_PAGED_COMPILES_AVX_VNNI)
    if(GGML_PAGED_COMPILES_AVX_VNNI)
        list(APPEND int8_isas avx_vnni)
    endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    list(APPEND isas neon)
endif()

# Compiles the sources that follow `objects` once for each instruction set, and appends the results to the list named
# `objects`. With the word INT8 among them, the sets are `int8_isas`. Defines the GGML_PAGED_HAS_... macros in `target`,
# for the dispatch in cpp/simd.
function(ggml_paged_compile_for_each_isa target objects)
    cmake_parse_arguments(PARSE_ARGV 2 arg INT8 "" "")
    set(headers simd)
    if(arg_INT8)
        set(isas ${int8_isas})
        set(headers simd/int8)
    endif()
    foreach(isa ${isas})
        string(REPLACE / - library ${target}-${headers}-${isa})
        add_library(${library} OBJECT ${arg_UNPARSED_ARGUMENTS})
        target_include_directories(${library} PRIVATE ${PROJECT_SOURCE_DIR})
        target_compile_definitions(${library} PRIVATE
            GGML_PAGED_ISA=${isa} GGML_PAGED_SIMD_HEADER="cpp/${headers}/${isa}.h")
        # Exact mode needs the decode and prefill loops to round alike, so the compiler must not fuse multiply-adds.
        target_compile_options(${library} PRIVATE ${${isa}_flags} -ffp-contract=off)
        list(APPEND ${objects} $<TARGET_OBJECTS:${library}>)
        string(TOUPPER ${isa} name)
        target_compile_definitions(${target} PRIVATE GGML_PAGED_HAS_${name})
    endforeach()
    set(${objects} ${${objects}} PARENT_SCOPE)
endfunction()

set(sources
    attention/api.cpp
    attention/arrays.cpp
    attention/backend.cpp
    attention/cpu/backend.cpp
    attention/cpu/kernels.cpp
    attention/cpu/layout.cpp
    attention/cpu/runner.cpp
    attention/cpu/state.cpp
    attention/create_backend.cpp
    attention/gpu/api.cpp
    attention/gpu/backend.cpp
    attention/gpu/device.cpp
    attention/gpu/launch.cpp
    attention/gpu/node.cpp
    attention/gpu/pool.cpp
    attention/gpu/self_check.cpp
    attention/gpu/tables.cpp
    attention/node.cpp
    attention/op.cpp
    attention/reference.cpp
    attention/segments.cpp
    attention/sequences.cpp
    attention/tensor_rows.cpp
    cache/api.cpp
    cache/block_tables.cpp
    cache/coordinator.cpp
    cache/pool.cpp
    cache/prefix/api.cpp
    cache/prefix/prefix.cpp
    cache/prefix/prefix_cache.cpp
    cache/prefix/prefix_tree.cpp
    cache/prefix/snapshots.cpp
    cache/swap/store.cpp
    cache/swap/store_folder.cpp
    cache/swap/swap.cpp
    cache/tables.cpp
    common/error.cpp
    common/file.cpp
    common/memory.cpp
    common/pages.cpp
    common/sha256.cpp
    common/threads.cpp
    matmul/cpu/kernels.cpp
    matmul/cpu/runner.cpp
    matmul/dispatch.cpp
    matmul/float_matmul.cpp
    scheduler/api.cpp
    scheduler/kv_manager.cpp
    scheduler/planner.cpp
    scheduler/request.cpp
    scheduler/scheduler.cpp
    scheduler/sequences.cpp
    scheduler/snapshot_points.cpp
    simd/int8/isa.cpp
    simd/isa.cpp)
list(TRANSFORM sources PREPEND cpp/)
add_library(ggml-paged-core OBJECT ${sources})
target_include_directories(ggml-paged-core PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ggml-paged-core PRIVATE ${ggml_libraries})
set(core_objects $<TARGET_OBJECTS:ggml-paged-core>)
set(core_libraries Threads::Threads)
ggml_paged_compile_for_each_isa(ggml-paged-core core_objects cpp/attention/cpu/kernel.cpp cpp/matmul/float_kernel.cpp)
ggml_paged_compile_for_each_isa(ggml-paged-core core_objects INT8 cpp/matmul/cpu/kernel.cpp)

if(GGML_CUDA OR GGML_PAGED_CUDA)
    add_subdirectory(cuda)
    set_property(SOURCE cpp/attention/gpu/device.cpp APPEND PROPERTY COMPILE_DEFINITIONS GGML_PAGED_HAS_CUDA)
    list(APPEND core_objects $<TARGET_OBJECTS:ggml-paged-cuda>)
    list(APPEND core_libraries ggml-paged-cuda)
endif()

function(ggml_paged_add_core_to library)
    target_sources(${library} PRIVATE ${core_objects})
    target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
    target_link_libraries(${library} PRIVATE ${core_libraries})
endfunction()
