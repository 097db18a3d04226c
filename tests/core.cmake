# The test programs that need no llama.cpp. test_c.py runs them, and test_sanitizers.py builds them again.
set(here ${CMAKE_CURRENT_LIST_DIR})

add_executable(ggml-paged-test-api ${here}/c/test_api.c)
target_link_libraries(ggml-paged-test-api PRIVATE ggml-paged m)

add_executable(ggml-paged-test-pool ${here}/cache/test_pool.cpp)
target_link_libraries(ggml-paged-test-pool PRIVATE ggml-paged)

add_executable(ggml-paged-test-budget ${here}/scheduler/test_token_budget.cpp)
target_link_libraries(ggml-paged-test-budget PRIVATE ggml-paged)

add_executable(ggml-paged-test-drafts ${here}/scheduler/test_drafts.cpp)
target_link_libraries(ggml-paged-test-drafts PRIVATE ggml-paged)

add_executable(ggml-paged-test-threads ${here}/c/test_threads.cpp)
target_link_libraries(ggml-paged-test-threads PRIVATE ggml-paged Threads::Threads)

# The library does not export the layout, so its test compiles these sources again.
set(sources cpu/layout.cpp segments.cpp sequences.cpp)
list(TRANSFORM sources PREPEND ${here}/../cpp/attention/)
add_executable(ggml-paged-test-layout ${here}/attention/test_layout.cpp ${sources})
target_link_libraries(ggml-paged-test-layout PRIVATE ggml-paged)

foreach(name fused fusion matmul tasks)
    add_executable(ggml-paged-test-${name} ${here}/matmul/test_${name}.cpp)
    target_link_libraries(ggml-paged-test-${name} PRIVATE ggml-paged)
endforeach()
