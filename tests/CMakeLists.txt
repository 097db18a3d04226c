include(core.cmake)
add_subdirectory(cuda/emulator)
add_subdirectory(fuzz)

add_executable(ggml-paged-test-llama llama/test_llama.cpp)
target_link_libraries(ggml-paged-test-llama PRIVATE llama)

add_executable(ggml-paged-test-server server/test_policy.cpp)
target_link_libraries(ggml-paged-test-server PRIVATE llama)

add_library(opaque-memory SHARED server/opaque_memory.cpp)
target_link_libraries(opaque-memory PRIVATE llama)

add_library(no-compute SHARED agents/no_compute.c)
target_link_libraries(no-compute PRIVATE ggml)

add_executable(ggml-paged-test-cuda cuda/test_cuda.cpp)
target_link_libraries(ggml-paged-test-cuda PRIVATE ggml-paged)

add_library(gpu-memory SHARED cuda/gpu_memory.cpp)
target_link_libraries(gpu-memory PRIVATE ggml-paged)

# The library must keep libggml-paged as a dependency, though it finds the real function by name.
add_library(wrong-block SHARED c/wrong_block.c)
target_link_libraries(wrong-block PRIVATE ggml-paged ${CMAKE_DL_LIBS})
target_link_options(wrong-block PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>)

# These libraries are never built. They give clang-tidy the flags of a file that only a release compiles.
if(NOT GGML_PAGED_ALL_CPUS)
    include(${PROJECT_SOURCE_DIR}/cmake/cpu-variants.cmake)
    add_library(cpu-variant MODULE EXCLUDE_FROM_ALL c/wrong_block.c)
    ggml_paged_add_cpu_chooser(cpu-chooser ${GGML_PAGED_LLAMA_TREE}/ggml/include/ggml-cpu.h cpu-variant)
    set_target_properties(cpu-chooser PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

add_library(fake-host SHARED c/fake_host.cpp)
target_link_libraries(fake-host PRIVATE ${CMAKE_DL_LIBS})

# This library replaces two functions of the pinned libllama, which older trees lack.
file(STRINGS ${GGML_PAGED_LLAMA_TREE}/src/llama-graph.h has_attn_mask REGEX "struct llm_attn_mask")
if(has_attn_mask)
    add_library(forks-model SHARED llama/forks_model.cpp)
    set_target_properties(forks-model PROPERTIES CXX_VISIBILITY_PRESET default)
    target_include_directories(forks-model SYSTEM PRIVATE ${GGML_PAGED_LLAMA_TREE}/src)
    target_link_libraries(forks-model PRIVATE llama ${CMAKE_DL_LIBS})
endif()

# These programs print what they measured, for test_llama_memory.py, test_exact.py and test_architectures.py.
add_executable(ggml-paged-test-exact llama/test_exact.cpp)
target_link_libraries(ggml-paged-test-exact PRIVATE llama)

add_executable(ggml-paged-test-memory llama/test_memory.cpp)
target_link_libraries(ggml-paged-test-memory PRIVATE llama)

add_executable(ggml-paged-test-sparse llama/test_sparse.cpp)
target_link_libraries(ggml-paged-test-sparse PRIVATE llama)

add_executable(ggml-paged-test-window llama/test_window.cpp)
target_link_libraries(ggml-paged-test-window PRIVATE llama)

add_executable(ggml-paged-compare-model llama/compare_model.cpp)
target_link_libraries(ggml-paged-compare-model PRIVATE wrong-block llama)

if(GGML_PAGED_TOOLS)
    add_library(flush-log SHARED c/flush_log.cpp)
    target_link_libraries(flush-log PRIVATE llama-common)

    # These are llama.cpp's own tests, where the tree has them. The first writes a tiny model of each architecture.
    foreach(name llama-archs llama-context)
        file(GLOB sources ${GGML_PAGED_LLAMA_TREE}/tests/test-${name}.cpp ${GGML_PAGED_LLAMA_TREE}/tests/${name}/*.cpp)
        if(sources)
            add_executable(test-${name} ${sources})
            target_link_libraries(test-${name} PRIVATE llama-common)
            target_compile_options(test-${name} PRIVATE -w -O1)
        endif()
    endforeach()
endif()
