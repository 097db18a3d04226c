# cmake -S examples -B build/examples -Dggml-paged_DIR="$(ggml-paged path cmake)"
cmake_minimum_required(VERSION 3.21)
project(ggml-paged-examples LANGUAGES C)

set(CMAKE_C_STANDARD 99)
find_package(ggml-paged REQUIRED)

add_executable(generate generate.c)
target_link_libraries(generate PRIVATE ggml-paged::engine)
