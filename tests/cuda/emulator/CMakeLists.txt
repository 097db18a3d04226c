# The emulator runs the CUDA kernels' own source on the CPU. docs/cuda.md says how, and what it cannot show.

# These files are never sanitized: a sanitizer must not see the stack switches, and has nothing to find in the MMAs.
add_library(emulator-core OBJECT fiber.cpp warp.cpp wgmma.cpp)
target_link_libraries(emulator-core PRIVATE ggml)

function(ggml_paged_add_emulator name)
    add_library(${name} SHARED backend.cpp block.cpp driver.cpp kernels.cpp report.cpp timeline.cpp
        virtual_memory.cpp)
    target_include_directories(${name} PRIVATE .)
    target_include_directories(${name} SYSTEM PRIVATE ${GGML_PAGED_LLAMA_TREE}/ggml/src)
    target_compile_options(${name} PRIVATE -fno-strict-aliasing ${ARGN})
    target_link_options(${name} PRIVATE ${ARGN})
    target_link_libraries(${name} PRIVATE emulator-core ggml-paged)
endfunction()

ggml_paged_add_emulator(emulator)

include(CheckLinkerFlag)
check_linker_flag(CXX -fsanitize=address,undefined GGML_PAGED_HAS_SANITIZERS)
if(GGML_PAGED_HAS_SANITIZERS)
    ggml_paged_add_emulator(emulator-sanitized -O2 -g1 -fsanitize=address,alignment,bounds,signed-integer-overflow,shift
        -fno-sanitize-recover=all)
endif()
