# find_package(ggml-paged) defines:
#   ggml-paged::ggml-paged   the op, the cache and the scheduler, with ggml
#   ggml-paged::llama        the hooked libllama
#   ggml-paged::engine       the engine

if(TARGET ggml-paged::ggml-paged)
    return()
endif()

function(_ggml_paged_import name library)
    get_filename_component(prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
    add_library(ggml-paged::${name} SHARED IMPORTED)
    set_target_properties(ggml-paged::${name} PROPERTIES
        IMPORTED_LOCATION "${prefix}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${library}${CMAKE_SHARED_LIBRARY_SUFFIX}"
        INTERFACE_INCLUDE_DIRECTORIES "${prefix}/include"
        INTERFACE_LINK_LIBRARIES "${ARGN}")
endfunction()

_ggml_paged_import(ggml-base ggml-base)
_ggml_paged_import(ggml-cpu ggml-cpu ggml-paged::ggml-base)
_ggml_paged_import(ggml ggml ggml-paged::ggml-cpu)
_ggml_paged_import(ggml-paged ggml-paged ggml-paged::ggml)
_ggml_paged_import(llama llama ggml-paged::ggml-paged)
_ggml_paged_import(engine ggml-paged-engine ggml-paged::llama)
