// A loop of 8-bit dot products and nothing else. The build compiles this file once for each of the matmul's instruction
// sets.
#include "cpp/bench/peak.h"
#include "cpp/simd/tiles.h"

namespace ggml_paged::GGML_PAGED_ISA {
namespace {

// Without VNNI, the cheapest dot product is one that adds in 16 bits, which only small codes allow.
float multiply(int64_t repeats, float start) {
    Ints sums[tile_sums];
    GGML_PAGED_UNROLL
    for (int i = 0; i < tile_sums; ++i) {
        sums[i] = bits_of(splat(start + static_cast<float>(i)));
    }
    Ints x = sums[0];
    for (; repeats > 0; --repeats) {
        GGML_PAGED_UNROLL
        for (Ints & sum : sums) {
            sum = add_byte_dots(sum, has_vnni ? x : sum, x); // The compiler would hoist a product of constants.
        }
    }
    GGML_PAGED_UNROLL
    for (const Ints & sum : sums) {
        x = x | sum;
    }
    return first_lane(to_floats(x));
}

} // namespace

extern const MultiplyLoop byte_peak = {int64_t{8} * lanes * tile_sums, multiply};

} // namespace ggml_paged::GGML_PAGED_ISA
