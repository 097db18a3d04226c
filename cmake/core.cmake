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

# `isas` lists the instruction sets of this CPU family, and `<isa>_flags` holds the compiler flags of each.
set(isas portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    list(APPEND isas avx2 avx512)
    set(avx2_flags -mavx2 -mfma -mf16c)
    set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    list(APPEND isas neon)
endif()

# Compiles the sources that follow `objects` once for each instruction set, and appends the results to the list named
# `objects`. Defines GGML_PAGED_HAS_<ISA> in `target`, for the dispatch in cpp/simd/isa.h.
function(ggml_paged_compile_for_each_isa target objects)
    foreach(isa ${isas})
        add_library(${target}-${isa} OBJECT ${ARGN})
        target_include_directories(${target}-${isa} PRIVATE ${PROJECT_SOURCE_DIR})
        target_compile_definitions(${target}-${isa} PRIVATE
            GGML_PAGED_ISA=${isa} GGML_PAGED_SIMD_HEADER="cpp/simd/${isa}.h")
        # Exact mode needs the decode and prefill loops to round alike, so the compiler must not fuse multiply-adds.
        target_compile_options(${target}-${isa} PRIVATE ${${isa}_flags} -ffp-contract=off)
        list(APPEND ${objects} $<TARGET_OBJECTS:${target}-${isa}>)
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
    cache/pool.cpp
    cache/prefix/api.cpp
    cache/prefix/prefix.cpp
    cache/prefix/prefix_cache.cpp
    cache/prefix/prefix_tree.cpp
    cache/swap/store.cpp
    cache/swap/swap.cpp
    cache/tables.cpp
    common/error.cpp
    common/file.cpp
    common/memory.cpp
    common/pages.cpp
    common/threads.cpp
    matmul/float_matmul.cpp
    scheduler/api.cpp
    scheduler/kv_manager.cpp
    scheduler/planner.cpp
    scheduler/request.cpp
    scheduler/scheduler.cpp
    scheduler/sequences.cpp
    simd/isa.cpp)
list(TRANSFORM sources PREPEND cpp/)
add_library(ggml-paged-core OBJECT ${sources})
target_include_directories(ggml-paged-core PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ggml-paged-core PRIVATE ${ggml_libraries})
set(core_objects $<TARGET_OBJECTS:ggml-paged-core>)
set(core_libraries Threads::Threads)
ggml_paged_compile_for_each_isa(ggml-paged-core core_objects cpp/attention/cpu/kernel.cpp cpp/matmul/kernel.cpp)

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
