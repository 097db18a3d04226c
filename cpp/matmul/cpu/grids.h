// The grids of the IQ1, IQ2 and IQ3 types. Such a type stores 4 or 8 weights as one index into its grid.
#pragma once

#include "ggml_paged/common.h"

#include <cstdint>

namespace ggml_paged {

// A weight's level is an index into its type's table here, which gives its code. A sign bit adds 8 to the level.
// In the IQ1 types, that bit is the sign of an eighth that is added to -1, 0 or 1, and the codes count eighths.
constexpr int8_t iq1_values[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
constexpr int8_t iq2_values[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
constexpr int8_t iq3_xxs_values[16] = {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31};
constexpr int8_t iq3_s_values[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

// An entry has the levels of its first four weights in its low nibbles, and those of any others in its high nibbles.
struct Grids {
    uint32_t iq1[2048];
    uint32_t iq2_xxs[256];
    uint32_t iq2_xs[512];
    uint32_t iq2_s[1024];
    uint32_t iq3_xxs[256];
    uint32_t iq3_s[512];
};

// Returns the grids of this ggml, which the first call finds by having it decode each index. The attribute lets
// the compiler move the call out of a loop.
[[gnu::const]] GGML_PAGED_API const Grids & grids();

} // namespace ggml_paged
