// The body of each benchmark program's `main`.
#pragma once

#include "cpp/common/error.h"

#include <iostream>
#include <vector>

inline int run_program(void (*run)(const std::vector<std::string> & arguments), int argc, char ** argv) {
    if (ggml_paged::guard([&] { run({argv + 1, argv + argc}); }) != GGML_PAGED_OK) {
        std::cerr << ggml_paged_last_error() << "\n";
        return 1;
    }
    return 0;
}
