# An older tree has no unity build, so most of its build's time goes to parsing the same headers.
function(precompile_headers)
    get_target_property(has_unity_build llama UNITY_BUILD)
    if(NOT has_unity_build)
        target_precompile_headers(llama PRIVATE ${PROJECT_SOURCE_DIR}/src/models/models.h)
    endif()
endfunction()

cmake_language(DEFER CALL precompile_headers)
