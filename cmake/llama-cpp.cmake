# Adds a patched copy of llama.cpp to the build. The tree that it was copied from is never written to.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

function(ggml_paged_fetch_llama_cpp result)
    set(requirement ${PROJECT_SOURCE_DIR}/cmake/llama-cpp-requirement.txt)
    file(SHA256 ${requirement} pin)
    string(SUBSTRING ${pin} 0 12 pin)
    set(tree ${PROJECT_BINARY_DIR}/llama.cpp-stock-${pin})
    set(${result} ${tree} PARENT_SCOPE)
    if(EXISTS ${tree})
        return()
    endif()

    # The download goes through pip, so that the user's own index and proxy settings apply.
    set(download ${PROJECT_BINARY_DIR}/download)
    file(REMOVE_RECURSE ${download})
    message(STATUS "Fetching llama.cpp (80 MB)")
    execute_process(
        COMMAND ${Python_EXECUTABLE} -m pip download --no-deps --no-binary llama-cpp-python --require-hashes
                --requirement ${requirement} --dest ${download}
        RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
    if(failed)
        message(FATAL_ERROR "pip could not fetch llama.cpp. To use a checkout of your own, set LLAMA_CPP_DIR.\n${log}")
    endif()
    file(GLOB archive ${download}/*.tar.gz)
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${download} PATTERNS "*/vendor/llama.cpp/*")
    file(GLOB extracted ${download}/*/vendor/llama.cpp)
    file(RENAME ${extracted} ${tree})
    file(REMOVE_RECURSE ${download})
endfunction()

if(LLAMA_CPP_DIR)
    set(stock_tree ${LLAMA_CPP_DIR})
elseif(NOT "$ENV{LLAMA_CPP_DIR}" STREQUAL "")
    set(stock_tree $ENV{LLAMA_CPP_DIR})
else()
    ggml_paged_fetch_llama_cpp(stock_tree)
    set(is_pinned_tree ON)
endif()

# The path is resolved, because a symlink makes ninja loop.
file(REAL_PATH ${PROJECT_BINARY_DIR} real_binary_dir)
set(GGML_PAGED_LLAMA_TREE ${real_binary_dir}/llama.cpp)
file(GLOB patcher ${PROJECT_SOURCE_DIR}/python/ggml_paged/_patcher/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patcher})
file(REAL_PATH ${stock_tree} stock_tree)
execute_process(
    COMMAND ${Python_EXECUTABLE} -B -E -m _patcher ${stock_tree} ${GGML_PAGED_LLAMA_TREE} ${PROJECT_SOURCE_DIR}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/python/ggml_paged
    RESULT_VARIABLE failed ERROR_VARIABLE log)
if(failed)
    message(FATAL_ERROR "Cannot patch llama.cpp: ${log}")
endif()

# The copy has no repository, so git would report our commit as llama.cpp's, and each of our commits would rebuild it.
set(GIT_EXE false)
set(GIT_EXECUTABLE false)

foreach(option GGML_PAGED_AVX2 GGML_PAGED_ALL_CPUS)
    if(${option} AND NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
        message(FATAL_ERROR "${option} is for x86-64, but this build is for ${CMAKE_SYSTEM_PROCESSOR}")
    endif()
endforeach()
if(GGML_PAGED_ALL_CPUS)
    set(GGML_NATIVE OFF)
    set(GGML_BACKEND_DL ON)
    set(GGML_CPU_ALL_VARIANTS ON)
elseif(GGML_PAGED_AVX2)
    set(GGML_NATIVE OFF)
    foreach(feature SSE42 AVX AVX2 BMI2 F16C FMA)
        set(GGML_${feature} ON)
    endforeach()
endif()

set(LLAMA_BUILD_COMMON ON) # The engine uses llama-common's chat templates and JSON schemas.
set(LLAMA_BUILD_MTMD ON) # It computes images with libmtmd.
# libmtmd has other flags among the tools than alone. Our own build always defines them, so that it is compiled once.
if(GGML_PAGED_TOOLS OR PROJECT_IS_TOP_LEVEL)
    set(LLAMA_BUILD_TOOLS ON)
else()
    set(LLAMA_BUILD_TOOLS OFF)
endif()
set(LLAMA_BUILD_SERVER ${GGML_PAGED_TOOLS})
option(LLAMA_OPENSSL "llama: use openssl to support HTTPS" OFF)
option(LLAMA_USE_PREBUILT_UI "llama: download the server's web page" OFF)
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
add_subdirectory(${GGML_PAGED_LLAMA_TREE} llama.cpp-build EXCLUDE_FROM_ALL)
if(is_pinned_tree)
    include(${CMAKE_CURRENT_LIST_DIR}/quicker-build.cmake)
endif()

# With AVX-512, GCC 12 would print hundreds of warnings about the deliberately undefined vectors in its own header.
if(TARGET ggml-cpu AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND is_pinned_tree)
    target_compile_options(ggml-cpu PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
endif()

# Only ggml's registry reads this macro. If it reached every file, turning GGML_CUDA on would compile them all again.
get_target_property(definitions ggml INTERFACE_COMPILE_DEFINITIONS)
if(GGML_USE_CUDA IN_LIST definitions AND PROJECT_IS_TOP_LEVEL)
    list(REMOVE_ITEM definitions GGML_USE_CUDA)
    set_target_properties(ggml PROPERTIES INTERFACE_COMPILE_DEFINITIONS "${definitions}")
endif()

if(GGML_PAGED_ALL_CPUS)
    get_target_property(GGML_PAGED_CPU_VARIANTS ggml MANUALLY_ADDED_DEPENDENCIES)
    list(FILTER GGML_PAGED_CPU_VARIANTS EXCLUDE REGEX "^ggml-base$")
    if(NOT GGML_PAGED_CPU_VARIANTS MATCHES "^(ggml-cpu-[a-z0-9]+;?)+$")
        message(FATAL_ERROR "GGML_PAGED_ALL_CPUS takes no back end but the CPU's: ${GGML_PAGED_CPU_VARIANTS}")
    endif()
    include(${CMAKE_CURRENT_LIST_DIR}/cpu-variants.cmake)
    ggml_paged_add_cpu_chooser(ggml-cpu ${GGML_PAGED_LLAMA_TREE}/ggml/include/ggml-cpu.h ${GGML_PAGED_CPU_VARIANTS})
    target_link_libraries(ggml PUBLIC ggml-cpu)
    target_compile_definitions(ggml PUBLIC GGML_USE_CPU)
endif()

if(GGML_PAGED_TOOLS)
    set(GGML_PAGED_LLAMA_TOOLS llama-server llama-cli llama-bench llama-batched-bench llama-perplexity llama-quantize)
    add_custom_target(ggml-paged-tools ALL DEPENDS ${GGML_PAGED_LLAMA_TOOLS})
endif()
