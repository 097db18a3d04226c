// The kernels of kernel.h. This file is compiled once for each instruction set.
#include "cpp/fused/kernel.h"

#include "cpp/simd/exponential.h"

#include <math.h> // NOLINT(modernize-deprecated-headers): <cmath> would give inline functions

namespace ggml_paged::GGML_PAGED_ISA {
namespace {

GGML_PAGED_INLINE void prefetch(const float * from, int64_t count) {
    for (int64_t i = 0; i < count; i += line_floats) {
        GGML_PAGED_PREFETCH(from + i);
    }
}

// One pass over the state serves a token: it decays and updates each column, and takes the column's dot products with
// this token's query and with the next token's key.
template <bool gates_keys>
class DeltaNet {
public:
    explicit DeltaNet(const DeltaNetTile & tile) : tile_(tile), size_(tile.size), state_(tile.state) {}

    void run() {
        prepare(0);
        for (int64_t column = 0; column < tile_.columns; column += 4) {
            start_columns(column);
        }
        for (int64_t token = 0; token < tile_.tokens; ++token) {
            step(token);
        }
    }

private:
    // Sets the decay of a token, and the key that the state is multiplied by before that decay.
    void prepare(int64_t token) {
        float * decay = decays_[token % 2];
        if constexpr (gates_keys) {
            for (int64_t i = 0; i < size_; i += lanes) {
                store(decay + i, exp2(load(tile_.gate[token] + i) * splat(log2_e)));
                store(decayed_key_ + i, load(decay + i) * load(tile_.k[token] + i));
            }
        } else {
            store(decay, exp2(splat(*tile_.gate[token]) * splat(log2_e)));
        }
        next_key_ = gates_keys ? decayed_key_ : tile_.k[token];
    }

    // Takes four columns' dot products with the first key.
    void start_columns(int64_t first) {
        const float * state = state_ + first * size_;
        Vec sums[4] = {};
        for (int64_t i = 0; i < size_; i += lanes) {
            GGML_PAGED_UNROLL
            for (int64_t j = 0; j < 4; ++j) {
                sums[j] = fma(load(state + j * size_ + i), load(next_key_ + i), sums[j]);
            }
        }
        store_sums(sums[0], sums[1], sums[2], sums[3], dots_ + first, dots_ + first + 2);
    }

    void step(int64_t token) {
        const int64_t later = tile_.tokens - 1 - token;
        if (later > 0) {
            prepare(token + 1);
        }
        const float * const decay = decays_[token % 2];
        const float * const q = tile_.q[token];
        const float * const k = tile_.k[token];
        const float * const v = tile_.v[token];
        const float * const next_key = next_key_;
        const float beta = *tile_.beta[token];
        const int64_t size = size_;
        const float * from = state_;
        float * to = tile_.new_state.before(later);
        state_ = to;
        if (later > 1) {
            prefetch(tile_.k[token + 2], size);
            prefetch(tile_.q[token + 1], size);
            prefetch(tile_.v[token + 1], tile_.columns);
            prefetch(tile_.result[token + 1], tile_.columns);
        }

        float results[max_state_columns];
        for (int64_t column = 0; column < tile_.columns; column += 2, from += 2 * size, to += 2 * size) {
            const auto delta_of = [&](int64_t j) {
                return splat(beta * (v[j] - (gates_keys ? 1 : *decay) * dots_[j]));
            };
            const Vec deltas[2] = {delta_of(column), delta_of(column + 1)};
            const Vec one_decay = splat(*decay);
            Vec by_query[2] = {};
            Vec by_key[2] = {};
            if (later == 0) { // The next tile's state most often follows this one's.
                prefetch(from + tile_.columns * size, 2 * size);
            }
            GGML_PAGED_UNROLL_TWICE
            for (int64_t i = 0; i < size; i += lanes) {
                const Vec key = in_register(load(k + i));
                const Vec query = in_register(load(q + i));
                const Vec next = in_register(load(next_key + i));
                GGML_PAGED_UNROLL
                for (int64_t j = 0; j < 2; ++j) {
                    const Vec kept = load(from + j * size + i) * (gates_keys ? load(decay + i) : one_decay);
                    const Vec updated = fma(deltas[j], key, kept);
                    store(to + j * size + i, updated);
                    by_query[j] = fma(updated, query, by_query[j]);
                    by_key[j] = fma(updated, next, by_key[j]);
                }
            }
            store_sums(by_query[0], by_query[1], by_key[0], by_key[1], results + column, dots_ + column);
        }
        for (int64_t column = 0; column < tile_.columns; ++column) {
            tile_.result[token][column] = results[column] * scale_;
        }
    }

    const DeltaNetTile & tile_;
    int64_t size_;
    const float * state_;
    float scale_ = 1 / sqrtf(static_cast<float>(size_));
    const float * next_key_ = nullptr;
    float dots_[max_state_columns] = {}; // Each column's dot product with `next_key_`.
    float decays_[2][gates_keys ? max_state_size : lanes] = {};
    float decayed_key_[gates_keys ? max_state_size : 1] = {};
};

void delta_net(const DeltaNetTile & tile) {
    if (tile.has_gate_for_each_key) {
        DeltaNet<true>(tile).run();
    } else {
        DeltaNet<false>(tile).run();
    }
}

void scan(const ScanTile & given) {
    const ScanTile tile = given; // The compiler would otherwise read the fields again after each store.
    const float * state = tile.state;
    for (int64_t token = 0; token < tile.tokens; ++token) {
        const int64_t later = tile.tokens - 1 - token;
        const float step = *tile.step[token];
        const float dt = step > 20 ? step : logf(1 + expf(step));
        const Vec decay = splat(expf(tile.a * dt));
        const float * const b = tile.b[token];
        const float * const c = tile.c[token];
        const float * from = state;
        float * to = tile.new_state.before(later);
        state = to;
        if (later > 0) {
            prefetch(tile.b[token + 1], tile.size);
            prefetch(tile.c[token + 1], tile.size);
            prefetch(tile.x[token + 1], tile.columns);
            prefetch(tile.result[token + 1], tile.columns);
            prefetch(tile.step[token + 1], 1);
        }
        for (int64_t column = 0; column < tile.columns; column += 4, from += 4 * tile.size, to += 4 * tile.size) {
            const float * const x = tile.x[token] + column;
            const Vec inputs[4] = {splat(x[0] * dt), splat(x[1] * dt), splat(x[2] * dt), splat(x[3] * dt)};
            Vec sums[4] = {};
            if (later == 0) { // The next tile's state most often follows this one's.
                prefetch(from + tile.columns * tile.size, 4 * tile.size);
            }
            for (int64_t i = 0; i < tile.size; i += lanes) {
                const Vec key = in_register(load(b + i));
                const Vec query = in_register(load(c + i));
                GGML_PAGED_UNROLL
                for (int64_t j = 0; j < 4; ++j) {
                    const Vec updated = fma(inputs[j], key, load(from + j * tile.size + i) * decay);
                    store(to + j * tile.size + i, updated);
                    sums[j] = fma(updated, query, sums[j]);
                }
            }
            float * const result = tile.result[token] + column;
            store_sums(sums[0], sums[1], sums[2], sums[3], result, result + 2);
        }
    }
}

void convolve(const ConvolutionTile & tile) {
    constexpr int64_t kept = convolution_width - 1;
    const int64_t channels = tile.channels;
    float weights[convolution_width][max_convolution_channels];
    float state[kept][max_convolution_channels];
    for (int64_t channel = 0; channel < channels; ++channel) {
        for (int64_t tap = 0; tap < convolution_width; ++tap) {
            weights[tap][channel] = tile.weights[channel * convolution_width + tap];
        }
        for (int64_t tap = 0; tap < kept; ++tap) {
            state[tap][channel] = tile.state[channel * kept + tap];
        }
    }
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): no token is over `kept` before the first
    const auto input = [&](int64_t token) { return token < 0 ? state[kept + token] : tile.x[token]; };

    for (int64_t token = tile.first_token; token < tile.end_token; ++token) {
        const float * const window[] = {input(token - 3), input(token - 2), input(token - 1), input(token)};
        const float * const ahead = tile.x[token + 2];
        float * const result = tile.result[token];
        for (int64_t i = 0; i < channels; i += lanes) {
            GGML_PAGED_PREFETCH(ahead + i);
            Vec sum = load(window[0] + i) * load(weights[0] + i);
            GGML_PAGED_UNROLL
            for (int64_t tap = 1; tap < convolution_width; ++tap) {
                sum = fma(load(window[tap] + i), load(weights[tap] + i), sum);
            }
            store(result + i, silu(tile.bias != nullptr ? sum + load(tile.bias + i) : sum));
        }
    }

    for (int64_t slot = 0; slot < tile.new_state.count; ++slot) {
        const int64_t end = tile.end_token - slot;
        const float * const window[] = {input(end - 3), input(end - 2), input(end - 1)};
        float * const to = tile.new_state.slots[slot];
        for (int64_t channel = 0; channel < channels; ++channel) {
            for (int64_t tap = 0; tap < kept; ++tap) {
                to[channel * kept + tap] = window[tap][channel];
            }
        }
    }
}

void normalise(const NormRow & given) {
    const NormRow row = given; // The compiler would otherwise read the fields again after each store.
    Vec squares = splat(0);
    for (int64_t i = 0; i < row.size; i += lanes) {
        squares = fma(load(row.x + i), load(row.x + i), squares);
    }
    const Vec scale = splat(row.factor / sqrtf(sum_across(squares) / static_cast<float>(row.size) + row.epsilon));
    for (int64_t i = 0; i < row.size; i += lanes) {
        Vec value = load(row.x + i) * scale;
        value = row.weights != nullptr ? value * load(row.weights + i) : value;
        store(row.result + i, row.gate != nullptr ? value * silu(load(row.gate + i)) : value);
    }
}

void sum(const WeightedSum & given) {
    const WeightedSum sum = given;
    for (int64_t i = 0; i < sum.size; i += lanes) {
        Vec total = load(sum.rows[0] + i) * splat(*sum.weights[0]);
        for (int64_t row = 1; row < sum.count; ++row) {
            total = total + load(sum.rows[row] + i) * splat(*sum.weights[row]);
        }
        store(sum.result + i, total);
    }
}

} // namespace

extern const FusedKernels fused_kernels = {delta_net, scan, convolve, normalise, sum};

} // namespace ggml_paged::GGML_PAGED_ISA
