// The interface of the matmul kernels, which kernel.cpp implements for each instruction set.
//
// A value of the result depends only on its row of weights and its token. It has the same bits in a batch of any size,
// on any number of threads, and whether or not ggml has repacked the weights.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ggml_paged {

// These are ggml's types. Those that end in x8 are repacked: eight rows are interleaved, 8 bytes at a time.
enum class WeightFormat : uint8_t {
    q8_0,
    q4_0,
    q5_0,
    iq4_nl,
    mxfp4,
    q4_k,
    q5_k,
    q6_k,
    iq4_xs,
    q4_0_x8,
    iq4_nl_x8,
    mxfp4_x8,
    q4_k_x8,
    f16,
    bf16
};

// The weights must have at least this many rows, which fill the widest vector.
constexpr int64_t min_weight_rows = 16;

// The length of a row must be a multiple of this. Only floats can have any other length.
constexpr int64_t min_block_values = 16;

// A strip is multiplied by at most this many tokens in one call.
constexpr int32_t max_strip_tokens = 128;

struct MatmulToken {
    const char * x; // The token's activations, as StripKernel::quantise wrote them.
    float * result; // [rows]
};

// Describes the rows of a matrix that one call multiplies: `strip_rows` of them from `first_row`, or all that remain.
struct Strip {
    const char * weights; // [rows][dim]
    size_t row_bytes;
    int64_t rows;
    int64_t dim;
    int64_t first_row;
    const MatmulToken * tokens;
    int32_t token_count;
    const char * next; // The weights of the next call, which this one prefetches.
};

struct StripKernel {
    int32_t strip_rows;

    // The quantised activations of a token take `block_bytes` for each `block_values` values.
    int32_t block_values;
    int32_t block_bytes;

    void (*quantise)(const float * x, int64_t dim, char * to);
    void (*multiply)(const Strip & strip);
};

// Returns the fastest kernel for matrices that are each multiplied by about this many tokens. Any kernel of a format
// gives the same bits.
using KernelTable = const StripKernel & (*)(WeightFormat format, int64_t tokens);

} // namespace ggml_paged
