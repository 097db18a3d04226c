# Builds the kernels, which cmake/core.cmake links in. They need only CUDA's runtime: no cuBLAS, and no ggml.
# This folder also builds by itself, which is how the tests compile it for each architecture.
cmake_minimum_required(VERSION 3.21)
project(ggml-paged-cuda LANGUAGES CXX)
find_package(CUDAToolkit REQUIRED)

# The kernels must run wherever ggml-cuda does. Without ggml-cuda, the default is llama.cpp 1.0.0's list.
if(TARGET ggml-cuda)
    get_target_property(CMAKE_CUDA_ARCHITECTURES ggml-cuda CUDA_ARCHITECTURES)
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    if(CUDAToolkit_VERSION VERSION_LESS 13)
        set(CMAKE_CUDA_ARCHITECTURES 50-virtual 61-virtual 70-virtual)
    endif()
    list(APPEND CMAKE_CUDA_ARCHITECTURES 75-virtual 80-virtual 86-real)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 11.8)
        list(APPEND CMAKE_CUDA_ARCHITECTURES 89-real 90-virtual)
    endif()
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
        list(APPEND CMAKE_CUDA_ARCHITECTURES 120a-real)
    endif()
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.9)
        list(APPEND CMAKE_CUDA_ARCHITECTURES 103-real 121a-real)
    endif()
    set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES} CACHE STRING "CUDA architectures")
endif()
enable_language(CUDA)

add_library(ggml-paged-cuda OBJECT runtime.cu)

# From CUDA 12 on, sm_90 is built as sm_90a, which Hopper's wgmma needs. sm_90a runs on no later GPU, so any PTX for
# sm_90 is kept.
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(architectures STREQUAL "native" AND CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
    set(architectures ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12 AND architectures MATCHES "(^|;)90(-real|-virtual)?(;|$)")
    list(TRANSFORM architectures REPLACE "^90$" 90-virtual)
    list(REMOVE_ITEM architectures 90-real 90a-real)
    set_property(TARGET ggml-paged-cuda PROPERTY CUDA_ARCHITECTURES ${architectures} 90a-real)
endif()

set_target_properties(ggml-paged-cuda PROPERTIES
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_include_directories(ggml-paged-cuda PRIVATE . ..)
target_compile_options(ggml-paged-cuda PRIVATE --expt-relaxed-constexpr)
# The runtime is static, so that the library loads on a machine with no CUDA and can say there what is missing.
target_link_libraries(ggml-paged-cuda PUBLIC CUDA::cudart_static)
