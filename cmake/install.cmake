# Installs lib, include, and the packages for CMake and pkg-config. A build with llama.cpp also installs bin and share,
# as the wheel does.

set(cuda_libraries "")
if(TARGET ggml-paged-cuda)
    find_package(CUDAToolkit REQUIRED)
    set(cuda_libraries "-L${CUDAToolkit_LIBRARY_DIR} -lcudart_static -ldl -lrt")
endif()
list(TRANSFORM CMAKE_CXX_IMPLICIT_LINK_LIBRARIES PREPEND -l OUTPUT_VARIABLE cxx_libraries)
list(FILTER cxx_libraries INCLUDE REGEX "^-l(.*c\\+\\+.*|m)$")
list(JOIN cxx_libraries " " cxx_libraries)
set(static_libraries "${cuda_libraries} ${cxx_libraries} -pthread")

# Programs link the CPU back end, unless ggml loads it at run time.
if(GGML_PAGED_ALL_CPUS OR ((TARGET ggml-cpu OR TARGET ggml::ggml-cpu) AND NOT GGML_BACKEND_DL))
    set(cpu_library " -lggml-cpu")
endif()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(ggml-paged-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/ggml-paged-config.cmake.in ggml-paged-config.cmake @ONLY)
configure_file(cmake/ggml-paged.pc.in ggml-paged.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ggml-paged-config.cmake ${PROJECT_BINARY_DIR}/ggml-paged-config-version.cmake
    DESTINATION lib/cmake/ggml-paged)
install(FILES ${PROJECT_BINARY_DIR}/ggml-paged.pc DESTINATION lib/pkgconfig)
install(DIRECTORY ggml_paged DESTINATION include)
if(BUILD_SHARED_LIBS)
    set_target_properties(ggml-paged-static PROPERTIES EXCLUDE_FROM_ALL OFF OUTPUT_NAME ggml-paged)
    install(TARGETS ggml-paged-static ARCHIVE DESTINATION lib)
endif()

if(NOT GGML_PAGED_LLAMA)
    install(TARGETS ggml-paged LIBRARY DESTINATION lib ARCHIVE DESTINATION lib)
    return()
endif()

# Collects the shared libraries that `target` needs, itself included.
function(ggml_paged_collect_libraries target result)
    get_target_property(imported ${target} IMPORTED)
    get_target_property(aliased ${target} ALIASED_TARGET)
    if(imported OR aliased OR target IN_LIST ${result})
        return()
    endif()
    get_target_property(type ${target} TYPE)
    if(type STREQUAL "SHARED_LIBRARY")
        list(APPEND ${result} ${target})
    endif()
    get_target_property(dependencies ${target} LINK_LIBRARIES)
    foreach(dependency IN LISTS dependencies)
        if(TARGET ${dependency})
            ggml_paged_collect_libraries(${dependency} ${result})
        endif()
    endforeach()
    set(${result} ${${result}} PARENT_SCOPE)
endfunction()

set(libraries)
foreach(target ggml-paged-engine ${GGML_PAGED_LLAMA_TOOLS})
    ggml_paged_collect_libraries(${target} libraries)
endforeach()

# Some of llama.cpp's header lists are relative to their own folders, so install() would look for the files in ours.
set_target_properties(${libraries} PROPERTIES PUBLIC_HEADER "" PRIVATE_HEADER "")

# A process loads only one library of each name, so our libllama would stand in for another package's, such as
# llama-cpp-python's. So llama.cpp's libraries become libllama.so.paged and so on. The libraries that programs link
# against keep their plain names too. A wheel cannot hold a symlink, so there the plain name is a linker script.
set(linked "^(llama|ggml|ggml-base|ggml-cpu)$")
foreach(library ${libraries})
    if(NOT library MATCHES "^ggml-paged")
        set_property(TARGET ${library} PROPERTY VERSION)
        set_property(TARGET ${library} PROPERTY SOVERSION paged)
    endif()
    if(library MATCHES "^ggml-paged" OR (library MATCHES "${linked}" AND NOT SKBUILD))
        install(TARGETS ${library} LIBRARY DESTINATION lib)
    else()
        install(TARGETS ${library} LIBRARY DESTINATION lib NAMELINK_SKIP)
    endif()
    if(library MATCHES "${linked}" AND SKBUILD)
        file(CONFIGURE OUTPUT linker-scripts/lib${library}.so CONTENT "INPUT(lib${library}.so.paged)\n")
        install(FILES ${PROJECT_BINARY_DIR}/linker-scripts/lib${library}.so DESTINATION lib)
    endif()
endforeach()
if(GGML_PAGED_ALL_CPUS)
    install(TARGETS ${GGML_PAGED_CPU_VARIANTS} LIBRARY DESTINATION lib)
endif()
install(DIRECTORY ${GGML_PAGED_LLAMA_TREE}/include/ ${GGML_PAGED_LLAMA_TREE}/ggml/include/ DESTINATION include)
install(TARGETS ${GGML_PAGED_LLAMA_TOOLS} ${GGML_PAGED_BENCHMARKS} RUNTIME DESTINATION bin)
configure_file(cmake/ggml-paged-llama.pc.in ggml-paged-llama.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ggml-paged-llama.pc DESTINATION lib/pkgconfig)
install(DIRECTORY ${GGML_PAGED_LLAMA_TREE}/ggml-paged DESTINATION share) # `ggml-paged patch` copies these sources.
install(FILES ${GGML_PAGED_LLAMA_TREE}/LICENSE DESTINATION licenses/llama.cpp)
install(DIRECTORY ${GGML_PAGED_LLAMA_TREE}/licenses/ DESTINATION licenses/llama.cpp OPTIONAL)

# The extra `convert` runs llama.cpp's converter, which finds these files by their places in the tree.
install(FILES ${stock_tree}/convert_hf_to_gguf.py DESTINATION share/llama.cpp OPTIONAL)
foreach(folder conversion gguf-py/gguf models/templates)
    install(DIRECTORY ${stock_tree}/${folder}/ DESTINATION share/llama.cpp/${folder} OPTIONAL PATTERN __pycache__ EXCLUDE)
endforeach()
install(FILES ${stock_tree}/models/ggml-vocab-gpt-neox.gguf ${stock_tree}/models/ggml-vocab-llama-spm.gguf
    DESTINATION share/llama.cpp/models OPTIONAL)
