# Shortens the build of the pinned llama.cpp. Another tree is built as it is, since its files may not go together.

# Each of these files spends most of its time on the same headers and templates, so each group is compiled as one file.
set(common ${GGML_PAGED_LLAMA_TREE}/common)
file(GLOB parsers ${common}/parsers/*.cpp)
file(GLOB chat ${common}/chat.cpp ${common}/chat-auto-*.cpp ${common}/chat-diff-*.cpp ${common}/*peg-parser.cpp
    ${common}/json-schema*.cpp)
set_target_properties(llama-common PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(group parsers chat)
    set_source_files_properties(${${group}} TARGET_DIRECTORY llama-common PROPERTIES UNITY_GROUP ${group})
endforeach()

# These large files only read flags, find models and fill tables as a program starts, so their speed does not matter.
if(NOT MSVC AND CMAKE_BUILD_TYPE STREQUAL Release)
    set_property(SOURCE ${common}/arg.cpp ${common}/download.cpp ${common}/hf-cache.cpp ${common}/preset.cpp
        TARGET_DIRECTORY llama-common APPEND PROPERTY COMPILE_OPTIONS -O1)
    set_property(SOURCE ${GGML_PAGED_LLAMA_TREE}/src/unicode-data.cpp
        TARGET_DIRECTORY llama APPEND PROPERTY COMPILE_OPTIONS -O1)
endif()
