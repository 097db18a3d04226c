#pragma once

#include <cstddef>
#include <cstdint>

namespace ggml_paged {

// Loops that do nothing but read, or nothing but multiply. Each returns a value that depends on all of its work.
struct Peak {
    int64_t flops_per_repeat;
    float (*multiply)(int64_t repeats, float start);

    // In 1, 2, 4 or 8 equal `streams`, each of whole lines.
    float (*read)(const char * data, size_t bytes, size_t streams);
};

} // namespace ggml_paged
