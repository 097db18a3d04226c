# Builds the core and its test programs with the sanitizer flags in CMAKE_C_FLAGS and CMAKE_CXX_FLAGS. They link the
# ggml of the ordinary build.
cmake_minimum_required(VERSION 3.21)
project(ggml-paged-sanitized C CXX)

set(root ${PROJECT_SOURCE_DIR}/../..)
set(ORDINARY_BUILD ${root}/build CACHE PATH "Where ggml has been built")
add_library(ggml INTERFACE)
target_include_directories(ggml SYSTEM INTERFACE ${ORDINARY_BUILD}/llama.cpp/ggml/include)
foreach(name ggml ggml-cpu ggml-base)
    target_link_libraries(ggml INTERFACE ${ORDINARY_BUILD}/bin/lib${name}.so)
endforeach()

set(BUILD_SHARED_LIBS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_subdirectory(${root} ggml-paged)

# With a sanitizer, optimising the kernels of one instruction set takes many minutes.
get_directory_property(kernels DIRECTORY ${root} BUILDSYSTEM_TARGETS)
list(FILTER kernels INCLUDE REGEX ^ggml-paged-core-simd-)
foreach(target ${kernels})
    target_compile_options(${target} PRIVATE -O0)
endforeach()

set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)
include(${root}/tests/core.cmake)
add_subdirectory(${root}/tests/fuzz fuzz)

get_target_property(objects ggml-paged SOURCES)
add_executable(ggml-paged-test-kernels ${root}/tests/attention/kernels_alone.cpp ${objects})
target_include_directories(ggml-paged-test-kernels PRIVATE ${root})
target_link_libraries(ggml-paged-test-kernels PRIVATE ggml Threads::Threads)
