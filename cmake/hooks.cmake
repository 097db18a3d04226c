# Adds the hooks' bodies to the patched tree at GGML_PAGED_LLAMA_TREE. They read llama.cpp's internals, so they are
# compiled into llama.cpp's own targets.

set(sources
    llama/adapters/adapter_input.cpp
    llama/adapters/sequence_adapters.cpp
    llama/api.cpp
    llama/attach.cpp
    llama/drafts.cpp
    llama/exact/exact_graphs.cpp
    llama/exact/store_key.cpp
    llama/fingerprint.cpp
    llama/gpu/on_demand_buffer.cpp
    llama/gpu/on_demand_memory.cpp
    llama/gpu/transfers.cpp
    llama/grammar_lookahead.cpp
    llama/graph/attention.cpp
    llama/graph/graph.cpp
    llama/graph/image_order.cpp
    llama/graph/mask_check.cpp
    llama/graph/offload.cpp
    llama/graph/plan_input.cpp
    llama/memory/caches.cpp
    llama/memory/cell_tables.cpp
    llama/memory/cell_tokens.cpp
    llama/memory/k_shift.cpp
    llama/memory/kv_access.cpp
    llama/memory/kv_blocks.cpp
    llama/memory/lazy_memory.cpp
    llama/memory/llama_state.cpp
    llama/memory/opaque_state.cpp
    llama/memory/rollback_snapshots.cpp
    llama/memory/saved_cells.cpp
    llama/placement/compaction.cpp
    llama/placement/copy_on_write.cpp
    llama/placement/placement.cpp
    llama/model_traits.cpp
    llama/options.cpp
    llama/paged_context.cpp
    llama/pool_size.cpp
    llama/sparse/indexer.cpp
    llama/sparse/indexer_scores.cpp
    llama/sparse/pooled_keys.cpp
    llama/sparse/saved_streams.cpp
    llama/sparse/streams.cpp
    llama/trial/records.cpp
    llama/trial/trial.cpp
    llama/trial/trial_batch.cpp
    matmul/invariance.cpp
    matmul/lora.cpp
    matmul/strategy.cpp
    server/dispatcher.cpp
    server/drafts/model_drafts.cpp
    server/drafts/slot_drafts.cpp
    server/idle_timer.cpp
    server/memory/own_prefix.cpp
    server/memory/prompt_history.cpp
    server/memory/slot_cache.cpp
    server/memory/slot_file.cpp
    server/memory/window_refill.cpp
    server/metrics.cpp
    server/slot_kv.cpp
    server/slot_scheduler.cpp)
ggml_paged_resolve_sources(sources hooks)
target_sources(llama PRIVATE ${sources})
set_source_files_properties(${sources} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_property(SOURCE ${sources} TARGET_DIRECTORY llama
    APPEND PROPERTY INCLUDE_DIRECTORIES ${GGML_PAGED_LLAMA_TREE}/ggml/src)

include(${CMAKE_CURRENT_LIST_DIR}/hook-headers.cmake)
ggml_paged_add_hook_headers(
    ${PROJECT_SOURCE_DIR}/cpp/llama/hooks ${PROJECT_SOURCE_DIR}/cpp/server/hooks ${PROJECT_SOURCE_DIR}/cuda/hooks)

# GCC 12's _tile_loadconfig declares only 8 of the 64 bytes that it reads. The optimiser then drops the stores that fill
# ggml's configuration of the tiles, and the first matmul on a processor with AMX crashes.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    get_target_property(ggml_sources ggml-base SOURCE_DIR)
    set_property(SOURCE ${ggml_sources}/ggml-cpu/amx/mmq.cpp TARGET_DIRECTORY ggml-base
        APPEND PROPERTY COMPILE_OPTIONS -fno-dse -fno-tree-dse)
endif()

# Writes each of the page's files as a list of characters, which page.cpp includes.
function(ggml_paged_embed_page folder)
    set(lists ${CMAKE_CURRENT_BINARY_DIR}/ggml-paged-page)
    foreach(name kv-paged.html kv-paged.js kv-paged.css)
        set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/${name})
        file(READ ${folder}/${name} bytes HEX)
        string(REGEX REPLACE "(..)" "'\\\\x\\1',\n" characters ${bytes})
        file(CONFIGURE OUTPUT ${lists}/${name}.inc CONTENT "${characters}")
    endforeach()
    set_property(SOURCE ${folder}/page.cpp TARGET_DIRECTORY server-context APPEND PROPERTY INCLUDE_DIRECTORIES ${lists})
endfunction()

# Adds the files that use the types of llama.cpp's programs to the libraries that define those types.
function(ggml_paged_add_program_sources)
    # Under `ggml-paged patch --no-server`, the manifest lists no file of the server.
    set(manifest ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../manifest.json)
    set(server_has_hooks ON)
    if(EXISTS ${manifest})
        set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${manifest})
        file(STRINGS ${manifest} server_has_hooks REGEX "\"tools/server/")
    endif()

    get_filename_component(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../cpp/server ABSOLUTE)
    if(TARGET llama-common)
        get_filename_component(schema ${folder}/../schema ABSOLUTE)
        target_sources(llama-common PRIVATE
            ${folder}/flags.cpp ${schema}/check.cpp ${schema}/document.cpp ${schema}/formats.cpp
            ${schema}/pattern.cpp)
        if(NOT server_has_hooks)
            set_property(SOURCE ${folder}/flags.cpp TARGET_DIRECTORY llama-common
                APPEND PROPERTY COMPILE_DEFINITIONS GGML_PAGED_NO_SERVER)
        endif()
    endif()
    if(TARGET server-context AND server_has_hooks)
        target_sources(server-context PRIVATE
            ${folder}/drafts/default_drafter.cpp ${folder}/echo/echo.cpp ${folder}/echo/token_texts.cpp
            ${folder}/page/page.cpp ${folder}/page/props.cpp ${folder}/request_fields.cpp ${folder}/setup.cpp
            ${folder}/shutdown.cpp ${folder}/tasks.cpp)
        ggml_paged_embed_page(${folder}/page)
        get_target_property(server server-context SOURCE_DIR)
        file(STRINGS ${server}/server-context.cpp has_probabilities REGEX "populate_token_probs.*spec_i_batch")
        if(has_probabilities)
            set_property(SOURCE ${folder}/tasks.cpp TARGET_DIRECTORY server-context
                APPEND PROPERTY COMPILE_DEFINITIONS GGML_PAGED_DRAFTS_HAVE_PROBABILITIES)
        endif()
    endif()
endfunction()

# A patched tree adds our folder before it defines those libraries, so there the call is deferred to the end of
# llama.cpp's top-level CMakeLists.txt.
if(EXISTS ${PROJECT_SOURCE_DIR}/manifest.json)
    get_directory_property(parent PARENT_DIRECTORY)
    cmake_language(DEFER DIRECTORY ${parent} CALL ggml_paged_add_program_sources)
else()
    ggml_paged_add_program_sources()
endif()

add_library(ggml-paged::llama ALIAS llama)
