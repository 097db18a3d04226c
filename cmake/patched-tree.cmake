# Builds ggml-paged inside a patched llama.cpp. Our code becomes part of llama.cpp's own libraries, so whatever builds,
# installs or packages them needs no change.

if(DEFINED GGML_PAGED_LLAMA_TREE)
    return() # ggml-paged's own build compiles its checkout instead, and keeps libggml-paged a separate library.
endif()
get_filename_component(GGML_PAGED_LLAMA_TREE ${PROJECT_SOURCE_DIR} DIRECTORY)

option(GGML_PAGED "Build ggml-paged into llama.cpp; OFF: build stock llama.cpp" ON)
if(NOT GGML_PAGED)
    set(stubs ${PROJECT_SOURCE_DIR}/cmake/stubs)
    include(cmake/hook-headers.cmake)
    ggml_paged_add_hook_headers(${stubs} ${stubs} ${stubs})
    return()
endif()

include(cmake/core.cmake)
include(cmake/hooks.cmake)
ggml_paged_add_core_to(llama)
add_library(ggml-paged::ggml-paged ALIAS llama)

include(GNUInstallDirs)
install(DIRECTORY ggml_paged TYPE INCLUDE)
