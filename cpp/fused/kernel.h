// The interface of the kernels for fused ops, which kernel.cpp implements for each instruction set. All values are f32.
// A result depends only on its own sequence, and has the same bits however the tokens are divided into batches.
#pragma once

#include "cpp/common/compiler.h"

#include <cstddef>
#include <cstdint>

namespace ggml_paged {

// Every length that a kernel takes is a multiple of this, which fills the widest vector.
constexpr int64_t fused_multiple = 16;

// Row i begins `i * stride` floats after the first.
template <typename Float>
struct FloatRows {
    Float * first;
    size_t stride;

    GGML_PAGED_INLINE Float * operator[](size_t i) const { return first + i * stride; }
};

// Where a recurrent op leaves its state. Slot i gets the state as it was i tokens before the last, so that rejected
// drafts can be rolled back. There are no more slots than tokens.
struct StateSlots {
    FloatRows<float> slots;
    int64_t count;

    // Returns where the state goes after a token that has `later` tokens behind it.
    GGML_PAGED_INLINE float * before(int64_t later) const { return slots[later < count ? later : 0]; }
};

// A tile has a multiple of 4 columns of a state, and at most this many.
constexpr int64_t max_state_columns = 32;

// A column has at most this many values.
constexpr int64_t max_state_size = 256;

// Some columns of one head of a gated delta net, for consecutive tokens of one sequence. For each token,
//
//     state *= exp(gate);  state += k (beta (v - state k))^T;  result = state q / sqrt(size)
//
// A column depends on no other, so these stay in the L1 cache from the first token to the last.
struct DeltaNetTile {
    int64_t size; // The size of a head's keys.
    int64_t columns;
    int64_t tokens;
    bool has_gate_for_each_key;
    FloatRows<const float> q;    // [tokens][size]
    FloatRows<const float> k;    // [tokens][size]
    FloatRows<const float> v;    // [tokens][columns]
    FloatRows<const float> gate; // [tokens][1 or size]
    FloatRows<const float> beta; // [tokens][1]
    FloatRows<float> result;     // [tokens][columns]
    const float * state;         // [columns][size]. It may be one of the new slots.
    StateSlots new_state;
};

// Some columns of one head of Mamba 2, for consecutive tokens of one sequence. For each token, with dt =
// softplus(step),
//
//     state = exp(a dt) state + b (dt x)^T;  result = state c
struct ScanTile {
    int64_t size; // The length of a column.
    int64_t columns;
    int64_t tokens;
    float a;
    FloatRows<const float> step; // [tokens][1]
    FloatRows<const float> x;    // [tokens][columns]
    FloatRows<const float> b;    // [tokens][size]
    FloatRows<const float> c;    // [tokens][size]
    FloatRows<float> result;     // [tokens][columns]
    const float * state;         // [columns][size]. It may be one of the new slots.
    StateSlots new_state;
};

constexpr int64_t convolution_width = 4;
constexpr int64_t max_convolution_channels = 256;

// A causal convolution and SiLU, on some channels and some tokens of one sequence.
struct ConvolutionTile {
    int64_t channels;
    int64_t first_token;
    int64_t end_token;
    FloatRows<const float> x; // [tokens][channels], from the sequence's first token in this batch.
    FloatRows<float> result;  // [tokens][channels], likewise.
    const float * weights;    // [channels][convolution_width]
    const float * bias;       // [channels], or null.
    const float * state;      // [channels][convolution_width - 1]: the inputs before the first token.
    StateSlots new_state;     // The count is 0 unless the tile has the sequence's last token.
};

// result = x / sqrt(mean(x^2) + epsilon) * factor, and then times `weights` and silu(gate) where they are not null.
struct NormRow {
    int64_t size;
    float epsilon;
    float factor;
    const float * x;
    const float * weights;
    const float * gate;
    float * result;
};

// result = the sum of rows[i] * weights[i][0], in order, with each product rounded as ggml's MUL does.
struct WeightedSum {
    int64_t size;
    int64_t count;
    FloatRows<const float> rows;
    FloatRows<const float> weights;
    float * result;
};

struct FusedKernels {
    void (*delta_net)(const DeltaNetTile & tile);
    void (*scan)(const ScanTile & tile);
    void (*convolve)(const ConvolutionTile & tile);
    void (*normalise)(const NormRow & row);
    void (*sum)(const WeightedSum & sum);
};

} // namespace ggml_paged
