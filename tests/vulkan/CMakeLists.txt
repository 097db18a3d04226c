# Builds the real ggml-vulkan for the ordinary build, whose programs then take it by LD_PRELOAD. That saves compiling
# llama.cpp again, as GGML_VULKAN=ON would.
cmake_minimum_required(VERSION 3.21)
project(ggml-paged-vulkan LANGUAGES C CXX)

set(BUILD_SHARED_LIBS ON)
set(GIT_EXE false)
set(GGML_CPU OFF CACHE BOOL "")
set(GGML_VULKAN ON CACHE BOOL "")
add_subdirectory(${MAIN_BUILD}/llama.cpp/ggml ggml EXCLUDE_FROM_ALL)
target_compile_options(ggml-vulkan PRIVATE -O0)

add_library(preload-vulkan MODULE preload.c)
target_link_libraries(preload-vulkan PRIVATE ${MAIN_BUILD}/bin/libggml.so ggml-vulkan ggml-base)
