cmake_minimum_required(VERSION 3.21)
project(ggml-paged VERSION 0.1.0 LANGUAGES C CXX)

set(LLAMA_CPP_DIR "" CACHE PATH "A llama.cpp tree to build on; empty: fetch the pinned one")
option(GGML_PAGED_TOOLS "Build llama.cpp's programs, and the attention benchmark" ON)
option(GGML_PAGED_CUDA "Build the CUDA kernels even without ggml-cuda; GGML_CUDA implies them" OFF)
option(GGML_PAGED_TESTS "Build the C tests, which pytest runs" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(BUILD_SHARED_LIBS ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON) # a wheel cannot hold symlinks
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)

include(cmake/llama-cpp.cmake)

# Settings from here on are for our code alone.
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wpedantic>")

if(GGML_CUDA OR GGML_PAGED_CUDA)
    add_subdirectory(cuda)
endif()
add_subdirectory(cpp)
if(GGML_PAGED_TESTS)
    add_subdirectory(tests/c)
    add_subdirectory(tests/twin)
endif()

include(cmake/install.cmake)
