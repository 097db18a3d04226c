# Replaces the paths within cpp in the variable `list` by the files to compile. `part` goes into generated files' names.
#
# A build without the tests is a unity build, with one file for each folder of cpp, because most of the compiler's time
# goes to headers. CMake's UNITY_BUILD would not do: it is a property of the target, and some targets are llama.cpp's.
function(ggml_paged_resolve_sources list part)
    set(names ${${list}})
    get_filename_component(project ${CMAKE_CURRENT_FUNCTION_LIST_DIR} DIRECTORY)
    list(TRANSFORM names PREPEND ${project}/cpp/ OUTPUT_VARIABLE files)
    if(NOT GGML_PAGED_TESTS)
        set(files)
        list(TRANSFORM names REPLACE "/.*" "" OUTPUT_VARIABLE folders)
        list(REMOVE_DUPLICATES folders)
        foreach(folder ${folders})
            set(lines ${names})
            list(FILTER lines INCLUDE REGEX "^${folder}/")
            list(TRANSFORM lines REPLACE "(.+)" "#include \"cpp/\\1\"\n")
            list(JOIN lines "" content)
            set(file ${CMAKE_CURRENT_BINARY_DIR}/cpp/${folder}/unity-${part}.cpp)
            file(CONFIGURE OUTPUT ${file} CONTENT "${content}")
            list(APPEND files ${file})
        endforeach()
    endif()
    set(${list} ${files} PARENT_SCOPE)
endfunction()
