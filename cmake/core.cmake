# Builds the core (the attention op, the matmul kernel, the cache and the scheduler) as objects that a library takes in
# with ggml_paged_add_core_to. The core needs ggml, but not llama.cpp.

# The compiler settings below apply only to our targets, and not to llama.cpp's.
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(MSVC)
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:/permissive-;/bigobj>")
else()
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wpedantic>")
endif()

find_package(Threads REQUIRED)
if(TARGET ggml)
    set(ggml_libraries ggml)
else()
    set(ggml_libraries ggml::ggml ggml::ggml-base)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/isas.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/unity.cmake)

if(WIN32)
    set(system windows)
else()
    set(system posix)
endif()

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
    attention/gpu/mover.cpp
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
    cache/prefix/sequence_snapshots.cpp
    cache/prefix/snapshot_ranking.cpp
    cache/prefix/snapshots.cpp
    cache/swap/store.cpp
    cache/swap/store_folder.cpp
    cache/swap/swap.cpp
    cache/tables.cpp
    common/error.cpp
    common/host/cgroups.cpp
    common/host/share.cpp
    common/${system}/event.cpp
    common/${system}/file.cpp
    common/${system}/memory.cpp
    common/${system}/pages.cpp
    common/sha256.cpp
    common/threads.cpp
    fused/convolution.cpp
    fused/delta_net.cpp
    fused/draft_journal.cpp
    fused/expert_sum.cpp
    fused/fused_ops.cpp
    fused/graph_editor.cpp
    fused/norm.cpp
    fused/recurrent_state.cpp
    fused/scan.cpp
    matmul/cpu/fusion.cpp
    matmul/cpu/grids.cpp
    matmul/cpu/runner.cpp
    matmul/cpu/tasks.cpp
    matmul/dispatch.cpp
    matmul/float_matmul.cpp
    scheduler/api.cpp
    scheduler/drafts/drafter.cpp
    scheduler/drafts/speculation.cpp
    scheduler/drafts/step_cost.cpp
    scheduler/drafts/suffix_matches.cpp
    scheduler/kv_manager.cpp
    scheduler/planner.cpp
    scheduler/request.cpp
    scheduler/scheduler.cpp
    scheduler/sequences.cpp
    scheduler/snapshot_plan.cpp
    scheduler/token_budget.cpp
    simd/isa.cpp)
ggml_paged_resolve_sources(sources core)
# The version has a source file of its own, so that raising it recompiles nothing else.
file(CONFIGURE OUTPUT version.cpp CONTENT [[
#include "cpp/common/version.h"
const char * ggml_paged::version() { return "@PROJECT_VERSION@"; }
]])
add_library(ggml-paged-core OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/version.cpp)
target_include_directories(ggml-paged-core PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ggml-paged-core PRIVATE ${ggml_libraries})
set(core_objects $<TARGET_OBJECTS:ggml-paged-core>)
set(core_libraries Threads::Threads)
if(WIN32)
    list(APPEND core_libraries advapi32)
endif()
ggml_paged_compile_for_each_isa(ggml-paged-core core_objects cpp/attention/cpu/kernel.cpp cpp/matmul/float_kernel.cpp)
ggml_paged_compile_for_each_isa(ggml-paged-core core_objects INT8 cpp/matmul/cpu/kernel.cpp cpp/fused/kernel.cpp)

if(GGML_CUDA OR GGML_PAGED_CUDA)
    add_subdirectory(cuda)
    target_compile_definitions(ggml-paged-core PRIVATE GGML_PAGED_HAS_CUDA)
    list(APPEND core_objects $<TARGET_OBJECTS:ggml-paged-cuda>)
    list(APPEND core_libraries ggml-paged-cuda)
endif()

function(ggml_paged_add_core_to library)
    target_sources(${library} PRIVATE ${core_objects})
    target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
    target_link_libraries(${library} PRIVATE ${core_libraries})
    get_target_property(type ${library} TYPE)
    if(WIN32 AND type STREQUAL SHARED_LIBRARY)
        target_compile_definitions(ggml-paged-core PRIVATE GGML_PAGED_BUILDS_DLL)
        target_compile_definitions(${library} PRIVATE GGML_PAGED_BUILDS_DLL)
    endif()
endfunction()
