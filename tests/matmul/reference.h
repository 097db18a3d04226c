// Weights and matmul nodes for the tests, and a plain matmul in f64 to compare the kernels with.
#pragma once

#include "cpp/common/extra_buffers.h"
#include "cpp/common/ggml_cpu.h"
#include "cpp/matmul/cpu/runner.h"

#include <ggml-alloc.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <string_view>
#include <vector>

namespace ggml_paged::testing {

using Floats = std::vector<float>;

inline std::mt19937 generator; // NOLINT(bugprone-random-generator-seed,bugprone-throwing-static-initialization)

inline Floats random_floats(int64_t count) {
    Floats values(count);
    std::generate(values.begin(), values.end(),
                  [normal = std::normal_distribution<float>()]() mutable { return normal(generator); });
    return values;
}

inline ggml_context_ptr new_context() {
    return ggml_context_ptr(
        ggml_init({16 * ggml_tensor_overhead() + ggml_graph_overhead_custom(16, false), nullptr, true}));
}

// Returns ggml's buffer type for repacked weights if it takes this type on this CPU, or else null.
inline ggml_backend_buffer_type_t repacking_buffer_type(ggml_type type) {
    if (weight_formats_builds().empty()) { // Other processors have other layouts.
        return nullptr;
    }
    for (ggml_backend_buffer_type_t buffer_type : extra_buffer_types_for(type, 256, 16)) {
        if (ggml_backend_buft_name(buffer_type) == std::string_view("CPU_REPACK")) {
            return buffer_type;
        }
    }
    return nullptr;
}

// Writes `scale` to the f16 scale of a block, or valid scales of their own kinds in MXFP4 and NVFP4, and zero to the
// scale of any mins. The other bytes of a block may be anything.
inline void set_scales(ggml_type type, char * block, ggml_fp16_t scale) {
    const std::string_view name = ggml_type_name(type);
    const size_t end = ggml_type_size(type);
    if (name == "mxfp4") {
        *block = static_cast<char>(scale % 200);
    } else if (name == "nvfp4") {
        std::for_each(block, block + 4, [](char & byte) { byte &= 0x7f; });
    } else if (name == "iq1_m") {
        for (size_t i = 0; i < 4; ++i) {
            block[49 + 2 * i] = static_cast<char>((block[49 + 2 * i] & 0x0f) | (scale >> 4 * i) << 4);
        }
    } else {
        block += name == "q6_K" || name == "q3_K" ? end - 2 : name == "q2_K" ? end - 4 : 0;
        std::memcpy(block, &scale, sizeof(scale));
    }
    if (name == "q2_K" || name == "q4_K" || name == "q5_K" || name == "q4_1" || name == "q5_1") {
        std::memset(block + 2, 0, sizeof(scale)); // With mins, a weight could be the small difference of large terms.
    }
}

// ggml takes seconds to prepare for quantising to a grid, so those types get random bytes.
inline bool has_grid(ggml_type type) {
    const std::string_view family = std::string_view(ggml_type_name(type)).substr(0, 3);
    return family == "iq1" || family == "iq2" || family == "iq3";
}

// A tensor of weights, [matrices][rows][dim], with the values that ggml decodes from it.
class Weights {
    ggml_context_ptr context_ = new_context();

public:
    Weights(ggml_type type, ggml_backend_buffer_type_t buffer_type, int64_t dim, int64_t rows, int64_t matrices = 1)
        : tensor(ggml_new_tensor_3d(context_.get(), type, dim, rows, matrices)),
          buffer_(ggml_backend_alloc_ctx_tensors_from_buft(context_.get(), buffer_type)) {
        ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        // Quantising is slow, so a few random blocks are dealt out at random.
        constexpr int64_t pool_values = 2048;
        std::vector<char> pool(ggml_row_size(type, pool_values));
        if (!has_grid(type)) {
            ggml_quantize_chunk(type, random_floats(pool_values).data(), pool.data(), 0, 1, pool_values, nullptr);
        }
        const size_t block = ggml_type_size(type);
        std::vector<char> bytes(ggml_nbytes(tensor));
        for (size_t at = 0; at < bytes.size(); at += block) {
            std::memcpy(&bytes[at], &pool[generator() % (pool.size() / block) * block], block);
            if (has_grid(type)) {
                std::generate_n(&bytes[at], block, [] { return static_cast<char>(generator()); });
                set_scales(type, &bytes[at], 0x1c00 + generator() % 0x400);
            }
        }
        set(bytes);
    }

    void set(const std::vector<char> & bytes) {
        ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
        plain = bytes;
        values.resize(ggml_nelements(tensor));
        ggml_get_type_traits(tensor->type)->to_float(bytes.data(), values.data(), ggml_nelements(tensor));
    }

    ggml_tensor * tensor;
    std::vector<char> plain; // The bytes before any repacking.
    Floats values;

private:
    ggml_backend_buffer_ptr buffer_;
};

// Rounds activations as ggml does for weights of this type.
inline std::vector<double> rounded_for(ggml_type type, const float * x, int64_t dim) {
    std::vector<double> rounded(x, x + dim);
    const int64_t block = ggml_blck_size(type) == 64 ? 32 : ggml_blck_size(type);
    for (int64_t first = 0; first < dim && type != GGML_TYPE_F16; first += block) {
        if (type == GGML_TYPE_BF16) {
            rounded[first] = ggml_bf16_to_fp32(ggml_fp32_to_bf16(x[first]));
            continue;
        }
        float top = 0;
        std::for_each(x + first, x + first + block, [&](float value) { top = std::max(top, std::abs(value)); });
        const float factor = top > 0 ? 127 / top : 0;
        const double scale = block == 32 ? ggml_fp16_to_fp32(ggml_fp32_to_fp16(top / 127)) : top / 127.0;
        for (int64_t i = first; i < first + block; ++i) {
            rounded[i] = scale * std::nearbyint(x[i] * factor);
        }
    }
    return rounded;
}

// In q4_1 and q5_1, ggml multiplies a block's min by a sum of its activations that it has rounded to f16. Returns what
// that adds to a row's product.
inline double rounding_of_mins(const Weights & weights, int64_t row, const float * x) {
    const ggml_tensor & tensor = *weights.tensor;
    double added = 0;
    for (int64_t block = 0;
         (tensor.type == GGML_TYPE_Q4_1 || tensor.type == GGML_TYPE_Q5_1) && block < tensor.ne[0] / 32;
         ++block, x += 32) {
        float top = 0;
        float codes = 0;
        std::for_each(x, x + 32, [&](float value) { top = std::max(top, std::abs(value)); });
        std::for_each(x, x + 32, [&](float value) { codes += top > 0 ? std::nearbyint(value * (127 / top)) : 0; });
        const auto rounded = [](float value) { return double{ggml_fp16_to_fp32(ggml_fp32_to_fp16(value))}; };
        ggml_fp16_t min = 0;
        std::memcpy(&min, &weights.plain[row * tensor.nb[1] + block * tensor.nb[0] + 2], sizeof(min));
        added += ggml_fp16_to_fp32(min) * (rounded(top / 127 * codes) - rounded(top / 127) * codes);
    }
    return added;
}

// True if `result` is the matmul of one matrix and one token, up to the rounding of sums in f32.
inline bool is_product(const Weights & weights, int64_t matrix, const float * x, const float * result) {
    const int64_t dim = weights.tensor->ne[0];
    const int64_t rows = weights.tensor->ne[1];
    const std::vector<double> rounded = rounded_for(weights.tensor->type, x, dim);
    for (int64_t row = 0; row < rows; ++row) {
        const float * w = &weights.values[(matrix * rows + row) * dim];
        double sum = rounding_of_mins(weights, matrix * rows + row, x);
        double magnitude = 0;
        for (int64_t i = 0; i < dim; ++i) {
            sum += w[i] * rounded[i];
            magnitude += std::abs(w[i] * rounded[i]);
        }
        if (!(std::abs(result[row] - sum) <= 2e-6 * magnitude + 1e-37)) {
            return false;
        }
    }
    return true;
}

// Computes the node, with the kernels or, if they are null, with ggml's. Returns nothing if the kernels did not run.
inline Floats compute(ggml_context * ctx, ggml_tensor * node, const WeightFormats * kernels, int32_t threads) {
    Floats result(ggml_nelements(node), NAN);
    node->data = result.data();
    MatmulRunner runner(kernels != nullptr ? *kernels : WeightFormats{});
    if (const WeightFormat * format = runner.format_for(*node)) {
        runner.tag(*node, *format);
    }
    ggml_cgraph * graph = ggml_new_graph_custom(ctx, 16, false);
    ggml_build_forward_expand(graph, node);
    GgmlCpu().compute(graph, threads);
    return kernels == nullptr || runner.runs() == 1 ? result : Floats();
}

inline Floats multiply(const Weights & weights, Floats x, const WeightFormats * kernels, int32_t threads = 1) {
    const ggml_context_ptr context = new_context();
    const int64_t dim = weights.tensor->ne[0];
    ggml_tensor * tokens = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, dim, static_cast<int64_t>(x.size()) / dim);
    tokens->data = x.data();
    return compute(context.get(), ggml_mul_mat(context.get(), weights.tensor, tokens), kernels, threads);
}

} // namespace ggml_paged::testing
