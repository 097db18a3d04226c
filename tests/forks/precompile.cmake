# An older tree has no unity build, so most of its build's time goes to parsing the same headers.
function(precompile_headers)
    get_target_property(has_unity_build llama UNITY_BUILD)
    if(has_unity_build)
        return()
    endif()
    target_precompile_headers(llama PRIVATE ${PROJECT_SOURCE_DIR}/src/models/models.h)
    foreach(target llama-common mtmd server-context)
        if(TARGET ${target})
            target_precompile_headers(${target} PRIVATE
                <algorithm> <filesystem> <fstream> <functional> <map> <memory> <regex> <set> <sstream> <unordered_map>)
        endif()
    endforeach()
endfunction()

cmake_language(DEFER CALL precompile_headers)
