# cmake -S examples -B build/examples -Dggml-paged_DIR="$(ggml-paged path cmake)"
cmake_minimum_required(VERSION 3.21)
project(ggml-paged-examples LANGUAGES C)

set(CMAKE_C_STANDARD 99)
find_package(ggml-paged REQUIRED)

add_executable(attention attention.c)
target_link_libraries(attention PRIVATE ggml-paged::ggml-paged)

add_executable(attention-static attention.c)
target_link_libraries(attention-static PRIVATE ggml-paged::static)

add_executable(snapshots snapshots.c)
target_link_libraries(snapshots PRIVATE ggml-paged::ggml-paged)

if(TARGET ggml-paged::llama)
    add_executable(batching batching.c)
    target_link_libraries(batching PRIVATE ggml-paged::llama)

    add_executable(generate generate.c)
    target_link_libraries(generate PRIVATE ggml-paged::engine)
endif()
