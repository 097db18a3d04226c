# ggml-paged is shared or static as BUILD_SHARED_LIBS says. ggml-paged-static is built if it is linked or installed.
add_library(ggml-paged)
add_library(ggml-paged-static STATIC EXCLUDE_FROM_ALL)
foreach(library ggml-paged ggml-paged-static)
    ggml_paged_add_core_to(${library})
    target_link_libraries(${library} PUBLIC ${ggml_libraries})
endforeach()
add_library(ggml-paged::ggml-paged ALIAS ggml-paged)
add_library(ggml-paged::static ALIAS ggml-paged-static)

# Hidden visibility alone would still export instantiations of the standard library's templates.
function(ggml_paged_export_only_ours library)
    set(script ${PROJECT_SOURCE_DIR}/cmake/exports.map)
    target_link_options(${library} PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--version-script=${script}>)
    set_property(TARGET ${library} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()

ggml_paged_export_only_ours(ggml-paged)

if(NOT GGML_PAGED_LLAMA)
    return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/hooks.cmake)
target_link_libraries(llama PUBLIC ggml-paged)

add_library(ggml-paged-engine
    engine/answer.cpp
    engine/api.cpp
    engine/chat/chat_request.cpp
    engine/chat/images.cpp
    engine/chat/markup.cpp
    engine/chat/reply.cpp
    engine/chat/templates.cpp
    engine/chat/tool_choice.cpp
    engine/context.cpp
    engine/embedding.cpp
    engine/engine.cpp
    engine/errors.cpp
    engine/generation.cpp
    engine/model.cpp
    engine/output.cpp
    engine/sampling/constraints.cpp
    engine/sampling/grammar.cpp
    engine/sampling/sampler.cpp)
target_link_libraries(ggml-paged-engine PUBLIC llama PRIVATE llama-common mtmd)
target_include_directories(ggml-paged-engine SYSTEM PRIVATE ${GGML_PAGED_LLAMA_TREE}/vendor)
# llama-common's headers define static functions that we do not call.
set_property(SOURCE engine/chat/images.cpp engine/chat/reply.cpp engine/chat/templates.cpp engine/chat/tool_choice.cpp
    PROPERTY COMPILE_OPTIONS -Wno-unused-function)
ggml_paged_export_only_ours(ggml-paged-engine)
add_library(ggml-paged::engine ALIAS ggml-paged-engine)

# `make cuda-check` times the CUDA kernels before it has built llama.cpp's programs.
set(benchmarks)
if(GGML_PAGED_TOOLS OR GGML_PAGED_CUDA)
    list(APPEND benchmarks gpu gpu-attention)
endif()
if(GGML_PAGED_TOOLS)
    list(APPEND benchmarks attention matmul scale)
endif()
foreach(name ${benchmarks})
    string(REPLACE - _ source bench/${name}.cpp)
    add_executable(ggml-paged-bench-${name} ${source})
    target_link_libraries(ggml-paged-bench-${name} PRIVATE ggml-paged)
endforeach()
list(TRANSFORM benchmarks PREPEND ggml-paged-bench-)
set(GGML_PAGED_BENCHMARKS ${benchmarks} PARENT_SCOPE)

if(GGML_PAGED_TOOLS)
    add_library(ggml-paged-machine OBJECT bench/machine.cpp)
    target_link_libraries(ggml-paged-machine PRIVATE ggml-paged)
    set(machine_objects $<TARGET_OBJECTS:ggml-paged-machine>)
    ggml_paged_compile_for_each_isa(ggml-paged-machine machine_objects bench/peak.cpp)
    ggml_paged_compile_for_each_isa(ggml-paged-machine machine_objects INT8 bench/byte_peak.cpp)
    foreach(name attention matmul)
        target_sources(ggml-paged-bench-${name} PRIVATE ${machine_objects})
    endforeach()
endif()
