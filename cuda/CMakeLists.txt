# The kernels, which join the objects of core.cmake. They need CUDA's runtime alone: no cuBLAS, and no ggml.
# This folder also builds by itself, which is how the tests compile it for each architecture.
cmake_minimum_required(VERSION 3.21)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 75 80-real 90)
endif()
project(ggml-paged-cuda LANGUAGES CXX CUDA)
find_package(CUDAToolkit REQUIRED)

add_library(ggml-paged-cuda OBJECT runtime.cu)
set_target_properties(ggml-paged-cuda PROPERTIES
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_include_directories(ggml-paged-cuda PRIVATE . ..)
target_compile_options(ggml-paged-cuda PRIVATE --expt-relaxed-constexpr)
# Static, so that the library loads on a machine with no CUDA, and says there what is missing.
target_link_libraries(ggml-paged-cuda PUBLIC CUDA::cudart_static)
