// Loops that only read memory or only multiply, for measuring the machine's peak rates.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ggml_paged {

// Each loop returns a value that depends on all of its work, so that the compiler cannot remove any.
struct MultiplyLoop {
    int64_t operations_per_repeat;
    float (*run)(int64_t repeats, float start);
};

struct Peak {
    MultiplyLoop multiply;

    // Reads the data as 1, 2, 4 or 8 equal `streams`, each of which must be whole cache lines.
    float (*read)(const char * data, size_t bytes, size_t streams);
};

} // namespace ggml_paged
