# Adds the hooks' bodies to the patched tree at GGML_PAGED_LLAMA_TREE. They read libllama's internals, so they join it.

set(sources
    api.cpp
    attach.cpp
    caches.cpp
    cell_tables.cpp
    exact/exact_graphs.cpp
    exact/product_trial.cpp
    exact/product_ways.cpp
    fingerprint.cpp
    graph.cpp
    image_order.cpp
    kv_blocks.cpp
    lazy_memory.cpp
    moves.cpp
    paged_context.cpp
    placement.cpp
    plan_input.cpp
    pool_size.cpp
    rollback_snapshots.cpp
    server/counted_memory.cpp
    server/indexed_memory.cpp
    server/metrics.cpp
    server/slot_memory.cpp
    server/slot_scheduler.cpp
    server/slot_state.cpp
    slopes_input.cpp
    switch.cpp
    unshifted_keys.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/cpp/llama/)
target_sources(llama PRIVATE ${sources})
set_source_files_properties(${sources} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_property(SOURCE ${PROJECT_SOURCE_DIR}/cpp/llama/lazy_memory.cpp TARGET_DIRECTORY llama
    APPEND PROPERTY INCLUDE_DIRECTORIES ${GGML_PAGED_LLAMA_TREE}/ggml/src)
target_include_directories(llama PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/llama/hooks>)

# Every variant of the CPU back end is a target of that directory.
if(TARGET ggml-base)
    set_property(SOURCE ${GGML_PAGED_LLAMA_TREE}/ggml/src/ggml-cpu/ggml-cpu.c TARGET_DIRECTORY ggml-base
        APPEND PROPERTY INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/cpp/llama/hooks)
endif()

# All three compile ggml-cuda.cu.
foreach(backend ggml-cuda ggml-hip ggml-musa)
    if(TARGET ${backend})
        set_property(SOURCE ${GGML_PAGED_LLAMA_TREE}/ggml/src/ggml-cuda/ggml-cuda.cu TARGET_DIRECTORY ${backend}
            APPEND PROPERTY INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/cuda/hooks)
    endif()
endforeach()

add_library(ggml-paged::llama ALIAS llama)
