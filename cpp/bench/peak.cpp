// The build compiles this file once for each instruction set, as it does the kernels.
#include "cpp/bench/peak.h"

#include "cpp/simd/tiles.h"

namespace ggml_paged::GGML_PAGED_ISA {
namespace {

float multiply(int64_t repeats, float start) {
    Vec sums[tile_sums];
    GGML_PAGED_UNROLL
    for (int i = 0; i < tile_sums; ++i) {
        sums[i] = splat(start + static_cast<float>(i));
    }
    const Vec factor = splat(start);
    for (; repeats > 0; --repeats) {
        GGML_PAGED_UNROLL
        for (Vec & sum : sums) {
            sum = fma(sum, factor, factor);
        }
    }
    Vec all = splat(0);
    GGML_PAGED_UNROLL
    for (const Vec & sum : sums) {
        all = all + sum;
    }
    return first_lane(all);
}

// The loop takes maxima because the bytes may hold anything, and a maximum is as fast on a subnormal as on any other
// value.
template <size_t streams>
float read_streams(const float * data, size_t floats) {
    constexpr size_t line_vectors = line_floats / lanes;
    const size_t length = floats / streams;
    Vec tops[streams] = {};
    for (size_t at = 0; at < length; at += line_floats) {
        GGML_PAGED_UNROLL
        for (size_t i = 0; i < streams * line_vectors; ++i) {
            tops[i % streams] = max(tops[i % streams], load(data + i % streams * length + at + i / streams * lanes));
        }
    }
    Vec top = tops[0];
    GGML_PAGED_UNROLL
    for (const Vec & other : tops) {
        top = max(top, other);
    }
    return sum_across(top);
}

float read(const char * data, size_t bytes, size_t streams) {
    const auto loop = streams == 8   ? read_streams<8>
                      : streams == 4 ? read_streams<4>
                      : streams == 2 ? read_streams<2>
                                     : read_streams<1>;
    return loop(reinterpret_cast<const float *>(data), bytes / sizeof(float));
}

} // namespace

extern const Peak peak = {{int64_t{2} * lanes * tile_sums, multiply}, read};

} // namespace ggml_paged::GGML_PAGED_ISA
