# Puts the headers that declare the hooks on the include path of the tree at GGML_PAGED_LLAMA_TREE.

function(ggml_paged_add_hook_headers llama_folder server_folder cuda_folder)
    target_include_directories(llama PUBLIC $<BUILD_INTERFACE:${llama_folder}> $<BUILD_INTERFACE:${server_folder}>)

    # Every ggml-cpu variant is defined in ggml-base's directory, so one source property covers them all.
    if(TARGET ggml-base)
        set_property(SOURCE ${GGML_PAGED_LLAMA_TREE}/ggml/src/ggml-cpu/ggml-cpu.c TARGET_DIRECTORY ggml-base
            APPEND PROPERTY INCLUDE_DIRECTORIES ${llama_folder})
    endif()

    # The CUDA, HIP and MUSA back ends all compile ggml-cuda.cu.
    foreach(backend ggml-cuda ggml-hip ggml-musa)
        if(TARGET ${backend})
            set_property(SOURCE ${GGML_PAGED_LLAMA_TREE}/ggml/src/ggml-cuda/ggml-cuda.cu TARGET_DIRECTORY ${backend}
                APPEND PROPERTY INCLUDE_DIRECTORIES ${cuda_folder})
        endif()
    endforeach()
endfunction()
