# Under GGML_PAGED_ALL_CPUS, llama.cpp builds ggml-cpu once for each generation of processors. This adds the library
# that stands for them all, and gives ggml the CPU back end as any other build has it.

# Adds the library `name`. `header` is ggml-cpu.h, and the arguments after it are the variants' targets.
function(ggml_paged_add_cpu_chooser name header)
    file(STRINGS ${header} declarations REGEX "^ *GGML_BACKEND_API .*\\(")
    string(REGEX MATCHALL "GGML_BACKEND_API [^(]*" functions "${declarations}")
    list(TRANSFORM functions REPLACE "^.*[ *](ggml_[a-z0-9_]+) *$" "FUNCTION(\\1)\n")
    list(JOIN functions "" functions)
    file(CONFIGURE OUTPUT cpu-chooser/ggml-cpu-functions.inc CONTENT "${functions}")
    list(TRANSFORM ARGN REPLACE "(.+)" "\"lib\\1.so\"" OUTPUT_VARIABLE files)
    list(JOIN files "," files)

    add_library(${name} SHARED ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../cpp/variants/ggml_cpu.cpp)
    target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/cpu-chooser)
    target_compile_definitions(${name} PRIVATE GGML_PAGED_CPU_VARIANTS=${files} PUBLIC GGML_BACKEND_SHARED)
    target_compile_features(${name} PRIVATE cxx_std_17)
    target_link_libraries(${name} PRIVATE ggml-base ${CMAKE_DL_LIBS})
    foreach(variant ${ARGN})
        add_dependencies(${name} ${variant})
        # A variant calls its own functions directly, and not through the jumps.
        target_link_options(${variant} PRIVATE LINKER:-Bsymbolic-functions)
    endforeach()
endfunction()
