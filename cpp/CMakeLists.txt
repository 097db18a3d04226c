# ggml-paged: the op, the cache and the scheduler. It needs ggml, and no llama.cpp.
add_library(ggml-paged
    attention/api.cpp
    attention/arrays.cpp
    attention/cpu_plan.cpp
    attention/kernels.cpp
    attention/layout.cpp
    attention/node.cpp
    attention/op.cpp
    attention/plan.cpp
    attention/reference.cpp
    attention/segments.cpp
    attention/sequences.cpp
    attention/state.cpp
    cache/api.cpp
    cache/block_tables.cpp
    cache/pool.cpp
    cache/prefix.cpp
    cache/prefix_api.cpp
    cache/prefix_cache.cpp
    cache/prefix_tree.cpp
    cache/store.cpp
    cache/swap.cpp
    cache/tables.cpp
    common/error.cpp
    common/memory.cpp
    common/threads.cpp
    gpu/api.cpp
    gpu/card.cpp
    gpu/launch.cpp
    gpu/node.cpp
    gpu/plan.cpp
    gpu/pool.cpp
    gpu/self_check.cpp
    gpu/tables.cpp
    scheduler/api.cpp
    scheduler/planning.cpp
    scheduler/request.cpp
    scheduler/scheduler.cpp)
target_include_directories(ggml-paged PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ggml-paged PUBLIC ggml)
if(TARGET ggml-paged-cuda)
    target_link_libraries(ggml-paged PRIVATE ggml-paged-cuda)
    set_property(SOURCE gpu/card.cpp APPEND PROPERTY COMPILE_DEFINITIONS GGML_PAGED_HAS_CUDA)
endif()

# The instruction sets for this processor's family, and the flags of each.
set(isas portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    list(APPEND isas avx2 avx512)
    set(avx2_flags -mavx2 -mfma -mf16c)
    set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    list(APPEND isas neon)
endif()

# Adds one source to the target, compiled once for each instruction set.
function(ggml_paged_add_for_each_isa target source)
    foreach(isa ${isas})
        add_library(${target}-${isa} OBJECT ${source})
        target_include_directories(${target}-${isa} PRIVATE ${PROJECT_SOURCE_DIR})
        target_compile_definitions(${target}-${isa} PRIVATE
            GGML_PAGED_ISA=${isa} GGML_PAGED_SIMD_HEADER="cpp/attention/simd/${isa}.h")
        target_compile_options(${target}-${isa} PRIVATE ${${isa}_flags})
        target_link_libraries(${target} PRIVATE ${target}-${isa})
        string(TOUPPER ${isa} name)
        target_compile_definitions(${target} PRIVATE GGML_PAGED_HAS_${name})
    endforeach()
endfunction()

ggml_paged_add_for_each_isa(ggml-paged attention/cpu/kernel.cpp)

# The hooks' bodies read libllama's internals, so they become part of it.
target_sources(llama PRIVATE
    llama/api.cpp
    llama/attach.cpp
    llama/cell_tables.cpp
    llama/graph.cpp
    llama/kv_blocks.cpp
    llama/lazy_memory.cpp
    llama/paged_context.cpp
    llama/plan_input.cpp
    llama/pool_size.cpp
    llama/switch.cpp)
get_target_property(sources llama SOURCES)
list(FILTER sources INCLUDE REGEX "/cpp/llama/[a-z_]+\\.cpp$")
set_source_files_properties(${sources} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_property(SOURCE llama/lazy_memory.cpp TARGET_DIRECTORY llama
    APPEND PROPERTY INCLUDE_DIRECTORIES ${GGML_PAGED_LLAMA_TREE}/ggml/src)
target_include_directories(llama PUBLIC llama/hooks)
target_link_libraries(llama PUBLIC ggml-paged)

add_library(ggml-paged-engine
    llama/engine/api.cpp
    llama/engine/context.cpp
    llama/engine/engine.cpp
    llama/engine/errors.cpp
    llama/engine/fingerprint.cpp
    llama/engine/generation.cpp
    llama/engine/model.cpp
    llama/engine/output.cpp
    llama/engine/sampler.cpp)
target_link_libraries(ggml-paged-engine PUBLIC llama)

if(GGML_PAGED_TOOLS)
    foreach(name attention card)
        add_executable(ggml-paged-bench-${name} bench/${name}.cpp)
        target_link_libraries(ggml-paged-bench-${name} PRIVATE ggml-paged)
    endforeach()
    target_sources(ggml-paged-bench-attention PRIVATE bench/machine.cpp)
    ggml_paged_add_for_each_isa(ggml-paged-bench-attention bench/peak.cpp)
endif()
