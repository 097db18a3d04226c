// The interface of the matmul kernels, which kernel.cpp implements for each instruction set.
//
// A value of the result depends only on its row of weights and its token. It has the same bits in a batch of any size,
// on any number of threads, and whether or not ggml has repacked the weights.
#pragma once

#include <ggml.h>

#include <cstddef>
#include <cstdint>

namespace ggml_paged {

// The weights must have at least this many rows, which fill the widest vector.
constexpr int64_t min_weight_rows = 16;

// The length of a row must be a multiple of this. Rows of a quantised type always are.
constexpr int64_t min_block_values = 16;

// A strip is multiplied by at most this many tokens in one call.
constexpr int32_t max_strip_tokens = 128;

// What a kernel does to each sum before it stores the result.
enum class Epilogue : uint8_t {
    none,
    add,    // result = sum + operand
    swiglu, // result = sum * silu(operand)
};

struct MatmulToken {
    const char * x;        // The token's activations, as StripKernel::quantise wrote them.
    float * result;        // [rows]
    const float * operand; // [rows], for the epilogue. It may be `result` itself.
};

// A core reads memory a fifth faster from several places at once than from one.
constexpr size_t prefetch_streams = 4;

// The weights that a call prefetches for later ones: as many bytes as its own strip has, in equal streams.
struct Lookahead {
    const char * from;
    size_t stream_stride;
};

// A strip is the rows of a matrix that one call multiplies: `strip_rows` of them from `first_row`, or all that remain
// before row `rows`.
struct Strip {
    const char * weights; // [rows][dim]
    size_t row_bytes;
    int64_t rows;
    int64_t dim;
    int64_t first_row;
    const MatmulToken * tokens;
    int32_t token_count;
    Epilogue epilogue;
    Lookahead lookahead;
};

struct StripKernel {
    int32_t strip_rows;

    // For up to this many tokens, half a strip takes half the time. For more it takes as long as a whole strip.
    int32_t max_direct_tokens;

    // The quantised activations of a token take `block_bytes` for each `block_values` values.
    int32_t block_values;
    int32_t block_bytes;

    void (*quantise)(const float * x, int64_t dim, char * to);
    void (*multiply)(const Strip & strip);
};

// One row of the table at the end of kernel.cpp.
struct WeightFormat {
    ggml_type type;
    bool is_repacked; // The layout is ggml's for x86, with eight rows interleaved, and not that of a GGUF file.

    // Returns the fastest kernel for matrices that are each multiplied by about this many tokens. All the kernels of a
    // format give the same bits.
    const StripKernel & (*kernel_for)(int64_t tokens);

    // ggml is as fast unless each matrix, or on average each expert, is multiplied by at least this many tokens.
    int64_t min_batch = 1;

    // For MUL_MAT_ID, the whole batch must also have at least this many tokens.
    int64_t min_routed_batch = 1;
};

struct WeightFormats {
    const WeightFormat * rows;
    size_t count;

    const WeightFormat * begin() const { return rows; }
    const WeightFormat * end() const { return rows + count; }
};

} // namespace ggml_paged
