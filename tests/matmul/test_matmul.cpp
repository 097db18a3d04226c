// Compares the matmul kernels with a plain reference, for each row of their table of formats. Each test prints the
// names of the instruction sets that it ran. With EMULATED_ISA defined, it runs only that set, which is linked in.
#include "../c/harness.h"
#include "cpp/llama/exact/store_key.h"
#include "cpp/matmul/dispatch.h"
#include "cpp/matmul/trial.h"
#include "reference.h"

#include <functional>
#include <iostream>
#include <optional>

#ifdef EMULATED_ISA
namespace ggml_paged::EMULATED_ISA {
extern const WeightFormats weight_formats;
}
#endif

using namespace ggml_paged;
using namespace ggml_paged::testing;

namespace {

struct Case {
    const WeightFormats * kernels;
    ggml_type type;
    ggml_backend_buffer_type_t buffer_type;

    bool is_repacked() const { return buffer_type != ggml_backend_cpu_buffer_type(); }

    // ggml repacks only whole groups of 8 rows.
    Weights weights(int64_t blocks, int64_t rows, int64_t matrices = 1) const {
        const int64_t block = std::max(ggml_blck_size(type), min_block_values);
        return {type, buffer_type, blocks * block, is_repacked() ? round_up<int64_t>(rows, 8) : rows, matrices};
    }

    void check(const Weights & weights, const Floats & x, int32_t threads = 1) const {
        const Floats result = multiply(weights, x, kernels, threads);
        const size_t dim = weights.tensor->ne[0];
        const size_t rows = weights.tensor->ne[1];
        CHECK(result.size() == x.size() / dim * rows);
        for (size_t token = 0; token < x.size() / dim; ++token) {
            CHECK(is_product(weights, 0, &x[token * dim], &result[token * rows]));
        }
    }
};

void for_each_case(const std::function<void(const Case &)> & visit) {
#ifdef EMULATED_ISA
    const IsaBuild<WeightFormats> builds[] = {{Isa::EMULATED_ISA, &EMULATED_ISA::weight_formats}};
#else
    const auto builds = weight_formats_builds();
#endif
    for (const auto & [isa, formats] : builds) {
        for (const WeightFormat & format : *formats) {
            if (format.type == GGML_TYPE_COUNT) {
                continue;
            }
            if (ggml_backend_buffer_type_t buffer_type =
                    format.is_repacked ? repacking_buffer_type(format.type) : ggml_backend_cpu_buffer_type()) {
                std::cerr << name_of(isa) << " " << ggml_type_name(format.type) << " "
                          << ggml_backend_buft_name(buffer_type) << "\n";
                visit({formats, format.type, buffer_type});
            }
        }
        std::cout << name_of(isa) << "\n";
    }
}

TEST(odd_shapes_equal_the_reference) {
    for_each_case([](const Case & c) {
        const int64_t longer_than_a_panel = ggml_blck_size(c.type) == 256 ? 5 : 37;
        const Weights long_rows = c.weights(longer_than_a_panel, 17);
        for (const int64_t tokens : {1, 6, 13}) {
            c.check(long_rows, random_floats(tokens * long_rows.tensor->ne[0]));
        }
        for (const int64_t rows : {16, 23, 40, 71}) {
            const Weights weights = c.weights(1, rows);
            c.check(weights, random_floats((rows % 7 + 1) * weights.tensor->ne[0]), 3);
        }
    });
}

TEST(a_token_has_the_same_bits_in_any_batch) {
    for_each_case([](const Case & c) {
        const Weights weights = c.weights(ggml_blck_size(c.type) == 256 ? 2 : 3, 19);
        const int64_t dim = weights.tensor->ne[0];
        const int64_t rows = weights.tensor->ne[1];
        const Floats x = random_floats(14 * dim);
        const Floats all = multiply(weights, x, c.kernels);
        for (const int64_t tokens : {1, 2, 3, 4, 5, 6, 7, 8, 11, 13}) {
            const Floats some =
                multiply(weights, {x.end() - tokens * dim, x.end()}, c.kernels, static_cast<int32_t>(tokens % 3 + 1));
            CHECK(some == Floats(all.end() - tokens * rows, all.end()));
        }
    });
}

TEST(repacking_changes_no_bit) {
    for_each_case([](const Case & c) {
        if (c.is_repacked()) {
            const Weights repacked = c.weights(2, 24);
            Weights plain = Case{c.kernels, c.type, ggml_backend_cpu_buffer_type()}.weights(2, 24);
            plain.set(repacked.plain);
            const Floats x = random_floats(7 * plain.tensor->ne[0]);
            CHECK(std::memcmp(plain.tensor->data, repacked.tensor->data, plain.plain.size()) != 0);
            CHECK(multiply(plain, x, c.kernels) == multiply(repacked, x, c.kernels));
        }
    });
}

// The largest codes and activations, all of one sign, are where sums in 16 bits would overflow.
TEST(zero_and_extreme_values_equal_the_reference) {
    for_each_case([](const Case & c) {
        Weights weights = c.weights(2, 32);
        const int64_t dim = weights.tensor->ne[0];
        constexpr int fills[] = {0x00, 0xff, 0x80, 0x7f, 0x77, 0x88, 0x0f, -1};
        constexpr ggml_fp16_t scales[] = {0x3c00, 0x0000, 0x0001, 0xfbff};
        std::vector<char> bytes = weights.plain;
        for (size_t at = 0; at < bytes.size(); ++at) {
            const int fill = fills[at / weights.tensor->nb[1] % 8];
            bytes[at] = static_cast<char>(fill >= 0 ? fill : generator());
        }
        for (size_t at = 0; at < bytes.size(); at += ggml_type_size(c.type)) {
            const ggml_fp16_t scale = scales[at / weights.tensor->nb[1] / 8];
            set_scales(c.type, &bytes[at], c.type == GGML_TYPE_BF16 ? scale & 0xbfff : scale);
        }
        weights.set(bytes);
        Floats x = random_floats(dim);
        const bool sums_in_f16 = c.type == GGML_TYPE_Q4_1 || c.type == GGML_TYPE_Q5_1;
        for (const float value : {1.0F, sums_in_f16 ? -2e3F : -3e4F, 0.0F, 1e-3F}) {
            x.insert(x.end(), dim, value);
        }
        for (int64_t i = 0; i < 4 * dim; ++i) {
            x.push_back((i >> (i / dim)) % 2 == 0 ? 2 : -2);
        }
        c.check(weights, x);
        x.insert(x.end(), 4 * dim, -1);
        c.check(weights, x);
        c.check(weights, {x.begin(), x.begin() + 3 * dim});
    });
}

// Each token has one activation of 127, and all others equal. So the sums in 16 bits pass every size up to the largest.
TEST(the_largest_codes_equal_the_reference_as_the_activations_grow) {
    for_each_case([](const Case & c) {
        if (c.type != GGML_TYPE_Q5_K && c.type != GGML_TYPE_IQ2_XS && c.type != GGML_TYPE_IQ3_XXS) {
            return;
        }
        // The last entry of each grid has large values, and in iq2_xs only the largest.
        Weights weights = c.weights(1, 16);
        std::vector<char> bytes(weights.plain.size(), -1);
        for (size_t at = 0; at < bytes.size(); ++at) {
            const size_t place = at % weights.tensor->nb[1];
            const bool has_signs =
                c.type == GGML_TYPE_IQ2_XS ? place % 2 == 1 : c.type == GGML_TYPE_IQ3_XXS && place >= 66;
            bytes[at] = static_cast<char>(has_signs ? c.type == GGML_TYPE_IQ2_XS : -1);
        }
        for (size_t at = 0; at < bytes.size(); at += weights.tensor->nb[1]) {
            set_scales(c.type, &bytes[at], 0x3c00);
        }
        weights.set(bytes);
        for (const float value : {66.0F, 67.0F, 95.0F, 96.0F, 127.0F}) {
            Floats x(size_t{4} * 256, value);
            std::fill_n(x.begin(), 256, 1); // The tile's other tokens decide, though this one would fit.
            for (size_t i = 0; i < x.size(); i += 256) {
                x[i] = 127;
                std::fill_n(&x[i + 1], 31, 0);
            }
            c.check(weights, x);
        }
    });
}

TEST(a_batch_may_be_larger_than_one_call_takes) {
    for_each_case([](const Case & c) {
        if (c.type == GGML_TYPE_Q4_0) {
            c.check(c.weights(1, 40), random_floats(int64_t{2 * max_strip_tokens + 3} * 32), 3);
        }
    });
}

// Experts 1 and 4 get no token, and one token goes to no expert.
TEST(experts_equal_the_reference) {
    for_each_case([](const Case & c) {
        const Weights weights = c.weights(1, 18, 5);
        const int64_t dim = weights.tensor->ne[0];
        const int64_t rows = weights.tensor->ne[1];
        constexpr int64_t tokens = 7;
        int32_t ids[tokens][3] = {{0, 2, 9}, {3, 0, 9}, {0, -1, 9}, {0, 3, 9}, {3, 0, 9}, {0, 3, 9}, {0, 0, 9}};
        for (const int64_t x_rows : {1, 2}) {
            const ggml_context_ptr context = new_context();
            Floats x = random_floats(tokens * x_rows * dim);
            ggml_tensor * input = ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, dim, x_rows, tokens);
            ggml_tensor * ranked = ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, 3, tokens);
            input->data = x.data();
            ranked->data = ids;
            ggml_tensor * top_two = ggml_view_2d(context.get(), ranked, 2, tokens, ranked->nb[1], 0);
            const Floats result =
                compute(context.get(), ggml_mul_mat_id(context.get(), weights.tensor, input, top_two), c.kernels, 2);
            CHECK(!result.empty());
            for (int64_t i = 0; i < 2 * tokens; ++i) {
                const float * row = &result[i * rows];
                const int32_t id = ids[i / 2][i % 2];
                CHECK(id < 0 ? std::count(row, row + rows, 0.0F) == rows
                             : is_product(weights, id, &x[(i / 2 * x_rows + i % x_rows) * dim], row));
            }
        }
    });
}

// The activations are a permuted view, and each matrix serves two of their slices.
TEST(matrices_are_broadcast_over_permuted_activations) {
    for_each_case([](const Case & c) {
        const Weights weights = c.weights(1, 16, 2);
        const int64_t dim = weights.tensor->ne[0];
        const ggml_context_ptr context = new_context();
        Floats x = random_floats(dim * 4 * 3 * 2);
        ggml_tensor * input = ggml_new_tensor_4d(context.get(), GGML_TYPE_F32, dim, 4, 3, 2);
        input->data = x.data();
        ggml_tensor * node =
            ggml_mul_mat(context.get(), weights.tensor, ggml_permute(context.get(), input, 0, 2, 1, 3));
        const Floats result = compute(context.get(), node, c.kernels, 2);
        CHECK(!result.empty());
        for (int64_t i = 0; i < 24; ++i) {
            const int64_t slice = i / 3 % 4;
            CHECK(is_product(weights, slice / 2, &x[(i / 12 * 12 + i % 3 * 4 + slice) * dim], &result[i * 16]));
        }
    });
}

// Only the order of the sums differs from ggml's, so the results are far closer than 8-bit rounding would leave them.
TEST(the_result_is_ggmls_up_to_the_order_of_sums) {
    for_each_case([](const Case & c) {
        if (weight_formats_builds().empty()) { // On other processors ggml rounds in other ways.
            return;
        }
        const Weights weights = c.weights(2, 16);
        const Floats x = random_floats(5 * weights.tensor->ne[0]);
        const Floats ours = multiply(weights, x, c.kernels);
        const Floats theirs = multiply(weights, x, nullptr);
        CHECK(ours.size() == theirs.size());
        for (size_t i = 0; i < ours.size(); ++i) {
            CHECK(std::abs(ours[i] - theirs[i]) < 1e-4);
        }
    });
}

// Builds a graph's result from a matmul's product `p`, and `other`, an input of the same shape.
using GraphTail = ggml_tensor * (*)(ggml_context * ctx, ggml_tensor * p, ggml_tensor * other);

// Checks that the fusion pass changes no bit of the result, and returns how many matmuls ran fused. ggml's allocator
// places the tensors, so results overwrite the inputs as they do in a model.
int64_t fused_runs_of(const Case & c, int64_t tokens, GraphTail tail) {
    const Weights weights = c.weights(1, 37);
    const Floats values = random_floats(tokens * (weights.tensor->ne[0] + weights.tensor->ne[1]));
    MatmulRunner runner(*c.kernels);
    const auto result_of = [&](bool fuses) {
        const ggml_context_ptr context = new_context();
        ggml_context * ctx = context.get();
        ggml_tensor * x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, weights.tensor->ne[0], tokens);
        ggml_tensor * other = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, weights.tensor->ne[1], tokens);
        ggml_tensor * product = ggml_mul_mat(ctx, weights.tensor, x);
        ggml_tensor * result = tail(ctx, product, other);
        ggml_cgraph * graph = ggml_new_graph_custom(ctx, 16, false);
        ggml_build_forward_expand(graph, ggml_set_name(other, "placed even if unused"));
        ggml_build_forward_expand(graph, result);
        runner.tag(*product, *runner.format_for(*product));
        if (fuses) {
            runner.fuse(*graph, true);
        }
        const ggml_gallocr_ptr allocator(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
        CHECK(ggml_gallocr_alloc_graph(allocator.get(), graph));
        std::memcpy(x->data, values.data(), ggml_nbytes(x));
        std::memcpy(other->data, &values[ggml_nelements(x)], ggml_nbytes(other));
        GgmlCpu().compute(graph, 2);
        return std::string(static_cast<const char *>(result->data), ggml_nbytes(result));
    };
    CHECK(result_of(true) == result_of(false) && runner.runs() == 2);
    return runner.fused_runs();
}

TEST(a_residual_or_bias_is_fused_where_that_is_safe_and_changes_no_bit) {
    const GraphTail fused[] = {
        [](auto ctx, auto p, auto other) { return ggml_add(ctx, p, other); },
        [](auto ctx, auto p, auto other) { return ggml_add(ctx, other, p); },
        [](auto ctx, auto p, auto other) { return ggml_add_inplace(ctx, other, p); },
        [](auto ctx, auto p, auto other) { return ggml_sqr(ctx, ggml_add_inplace(ctx, p, other)); },
        [](auto ctx, auto p, auto other) { return other->ne[1] = 1, ggml_add(ctx, p, other); }}; // a bias
    const GraphTail unfused[] = {
        [](auto ctx, auto p, auto other) { return ggml_mul(ctx, ggml_add(ctx, p, other), p); },
        [](auto ctx, auto p, auto other) { return ggml_mul(ctx, ggml_add(ctx, p, other), ggml_view_1d(ctx, p, 1, 0)); },
        [](auto ctx, auto p, auto other) { return ggml_set_output(p), ggml_add(ctx, p, other); },
        [](auto ctx, auto p, auto other) { return ggml_set_param(other), ggml_add(ctx, p, other); },
        [](auto ctx, auto p, auto) { return ggml_add(ctx, p, p); },
        [](auto ctx, auto p, auto other) { return other->ne[0] = 1, ggml_add(ctx, p, other); },
        [](auto ctx, auto p, auto other) { return other->nb[0] = 0, ggml_add(ctx, p, other); }};
    for_each_case([&](const Case & c) {
        for (const GraphTail tail : fused) {
            CHECK(fused_runs_of(c, 2, tail) == 1 && fused_runs_of(c, 13, tail) == 1);
        }
        for (const GraphTail tail : unfused) {
            CHECK(fused_runs_of(c, 2, tail) == 0);
        }
    });
}

// Runs a graph of the inputs x and ids after the fusion pass, or with none. Returns its result, and counts fused
// matmuls.
template <typename Build>
Floats run_graph(const Case & c, const Floats & values, int64_t tokens, std::optional<bool> keeps_bits,
                 int64_t & fused_runs, const Build & build) {
    const ggml_context_ptr context = new_context();
    ggml_context * ctx = context.get();
    ggml_tensor * x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, static_cast<int64_t>(values.size()) / tokens, 1, tokens);
    ggml_tensor * ids = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 2, tokens);
    ggml_tensor * result = build(ctx, x, ids);
    ggml_cgraph * graph = ggml_new_graph_custom(ctx, 16, false);
    ggml_build_forward_expand(graph, ids);
    ggml_build_forward_expand(graph, result);
    MatmulRunner runner(*c.kernels);
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        if (const WeightFormat * format = runner.format_for(*ggml_graph_node(graph, i))) {
            runner.tag(*ggml_graph_node(graph, i), *format);
        }
    }
    if (keeps_bits) {
        runner.fuse(*graph, *keeps_bits);
    }
    const ggml_gallocr_ptr allocator(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
    CHECK(ggml_gallocr_alloc_graph(allocator.get(), graph));
    std::memcpy(x->data, values.data(), ggml_nbytes(x));
    for (int32_t i = 0; i < 2 * tokens; ++i) {
        static_cast<int32_t *>(ids->data)[i] = i == 3 ? -1 : i % 3;
    }
    GgmlCpu().compute(graph, 2);
    fused_runs += runner.fused_runs();
    return {static_cast<float *>(result->data), static_cast<float *>(result->data) + ggml_nelements(result)};
}

TEST(the_gate_the_up_projection_and_swiglu_are_one_op_unless_bits_must_be_kept) {
    for_each_case([](const Case & c) {
        if (c.type != GGML_TYPE_Q4_0 && c.type != GGML_TYPE_IQ2_XS) {
            return;
        }
        // The two matrices must lie in one buffer, as a model's do.
        const Weights both = c.weights(1, 96, 3);
        const Weights up = c.weights(1, 96, 3);
        ggml_tensor up_beside = *up.tensor;
        up_beside.buffer = both.tensor->buffer;
        const auto check = [&](int64_t tokens, const auto & build) {
            const Floats x = random_floats(tokens * both.tensor->ne[0]);
            int64_t fused_runs = 0;
            const Floats expected = run_graph(c, x, tokens, std::nullopt, fused_runs, build);
            CHECK(run_graph(c, x, tokens, true, fused_runs, build) == expected && fused_runs == 0);
            const Floats fused = run_graph(c, x, tokens, false, fused_runs, build);
            CHECK(relative_difference(fused.data(), expected.data(), fused.size()) < 1e-6);
            return fused_runs;
        };
        const auto halves = [&](ggml_context * ctx, ggml_tensor * x, ggml_tensor * ids, size_t gate) {
            ggml_tensor * p = ggml_mul_mat_id(ctx, both.tensor, x, ids);
            const auto half = [&](size_t i) {
                return ggml_view_3d(ctx, p, 48, 2, p->ne[2], p->nb[1], p->nb[2], i * 48 * 4);
            };
            return ggml_swiglu_split(ctx, half(gate), half(1 - gate));
        };
        for (const int64_t tokens : {3, 9}) {
            CHECK(check(tokens, [&](auto ctx, auto x, auto ids) { return halves(ctx, x, ids, 0); }) == 1);
            CHECK(check(tokens, [&](auto ctx, auto x, auto ids) { return halves(ctx, x, ids, 1); }) == 0);
            CHECK(check(tokens, [&](auto ctx, auto x, auto ids) {
                      return ggml_swiglu_split(ctx, ggml_mul_mat_id(ctx, both.tensor, x, ids),
                                               ggml_mul_mat_id(ctx, &up_beside, x, ids));
                  }) == 1);
            CHECK(check(tokens, [&](auto ctx, auto x, auto) {
                      return ggml_swiglu_split(ctx, ggml_mul_mat(ctx, both.tensor, x),
                                               ggml_mul_mat(ctx, &up_beside, x));
                  }) == 1);
            CHECK(check(tokens, [&](auto ctx, auto x, auto) {
                      return ggml_geglu_split(ctx, ggml_mul_mat(ctx, both.tensor, x), ggml_mul_mat(ctx, &up_beside, x));
                  }) == 0);
        }
    });
}

int quantised_rows = 0;
StripKernel counting_kernel;

TEST(matmuls_of_one_input_quantise_it_once_unless_it_changes_between_them) {
    for_each_case([](const Case & c) {
        if (c.type != GGML_TYPE_Q8_0) {
            return;
        }
        static const StripKernel * real = nullptr;
        WeightFormat format =
            *std::find_if(c.kernels->begin(), c.kernels->end(), [&](auto row) { return row.type == c.type; });
        counting_kernel = *(real = &format.kernel_for(1));
        counting_kernel.quantise = [](const float * x, int64_t dim, char * to) {
            ++quantised_rows, real->quantise(x, dim, to);
        };
        format.kernel_for = [](int64_t) -> const StripKernel & { return counting_kernel; };
        const WeightFormats table = {&format, 1};
        const Weights weights = c.weights(1, 32);
        const Floats values = random_floats(32);
        for (const bool changes : {false, true}) {
            const auto build = [&](ggml_context * ctx, ggml_tensor * x, ggml_tensor *) {
                ggml_tensor * first = ggml_mul_mat(ctx, weights.tensor, x);
                first = changes ? ggml_mul(ctx, first, ggml_sqr_inplace(ctx, x)) : first;
                return ggml_sub(ctx, ggml_sqr(ctx, first), ggml_mul_mat(ctx, weights.tensor, x));
            };
            int64_t fused_runs = 0;
            quantised_rows = 0;
            CHECK(run_graph({&table, c.type, c.buffer_type}, values, 1, true, fused_runs, build) ==
                  run_graph(c, values, 1, std::nullopt, fused_runs, build));
            CHECK(quantised_rows == (changes ? 2 : 1));
        }
    });
}

// ggml repacks q2_K only for AVX-512, so on other processors the layout is made here.
TEST(repacked_q2_k_gives_the_bits_of_the_plain_layout) {
    for_each_case([](const Case & c) {
        if (c.type != GGML_TYPE_Q2_K || c.is_repacked()) {
            return;
        }
        const Weights weights = c.weights(1, 16);
        std::vector<char> repacked(weights.plain.size());
        for (size_t i = 0; i < repacked.size(); ++i) {
            const size_t row = i / 84 % 8;
            const size_t at = (i % 84 + 4) % 84; // The f16 scales move to the front.
            const size_t piece = at < 20 ? 2 : 8;
            const size_t start = at < 20 ? at / 2 * 2 : 20 + (at - 20) / 8 * 8;
            repacked[i / 672 * 672 + 8 * start + row * piece + at - start] = weights.plain[i];
        }
        const auto is_it = [](const WeightFormat & row) { return row.type == GGML_TYPE_Q2_K && row.is_repacked; };
        const StripKernel & kernel = std::find_if(c.kernels->begin(), c.kernels->end(), is_it)->kernel_for(1);
        const Floats x = random_floats(256);
        Floats quantised(256);
        Floats result(16);
        kernel.quantise(x.data(), 256, reinterpret_cast<char *>(quantised.data()));
        const MatmulToken token = {reinterpret_cast<char *>(quantised.data()), result.data(), result.data()};
        kernel.multiply({repacked.data(), 84, 16, 256, 0, &token, 1, Epilogue::none, {repacked.data(), 0}});
        CHECK(result == multiply(weights, x, c.kernels));
    });
}

#ifndef EMULATED_ISA

// The releases wrote these texts into the files of their stores.
TEST(exact_modes_store_key_is_the_released_one) {
    const ExactMatmuls matmuls = {{GGML_TYPE_F16, GGML_OP_MUL_MAT, MatmulStrategy::float_kernel},
                                  {GGML_TYPE_Q8_0, GGML_OP_MUL_MAT, MatmulStrategy::stock},
                                  {GGML_TYPE_Q2_K, GGML_OP_MUL_MAT, MatmulStrategy::padded},
                                  {GGML_TYPE_Q2_K, GGML_OP_MUL_MAT, MatmulStrategy::row_by_row},
                                  {GGML_TYPE_Q3_K, GGML_OP_MUL_MAT_ID, MatmulStrategy::reference},
                                  {GGML_TYPE_Q4_K, GGML_OP_MUL_MAT_ID, std::nullopt}};
    CHECK(exact_store_key("neon", matmuls, "avx2", "CPU") ==
          ", exact: neon, f16 on our kernel, q2_K by rows, q2_K in fours, q3_K experts by the reference, "
          "q4_K experts on the avx2 matmul, q8_0 as it is, CPU");
    for_each_case([](const Case &) {}); // test_matmul_kernels.py checks the names of the instruction sets.
}

bool is_taken(MatmulDispatch & dispatch, const Weights & weights, ggml_type x_type = GGML_TYPE_F32) {
    const ggml_context_ptr context = new_context();
    ggml_tensor * x = ggml_new_tensor_2d(context.get(), x_type, weights.tensor->ne[0], 64);
    return dispatch.take(*ggml_mul_mat(context.get(), weights.tensor, x));
}

TEST(ggml_keeps_what_the_kernels_cannot_read) {
    for_each_case([](const Case & c) {
        MatmulDispatch dispatch;
        const Weights weights = c.weights(1, 16);
        CHECK(is_taken(dispatch, weights));
        CHECK(!is_taken(dispatch, weights, GGML_TYPE_F16));
        CHECK(!is_taken(dispatch, c.weights(1, 8)));
        CHECK(!is_taken(dispatch, Weights(GGML_TYPE_F16, ggml_backend_cpu_buffer_type(), 24, 16)));
        CHECK(!is_taken(dispatch, Weights(GGML_TYPE_TQ2_0, ggml_backend_cpu_buffer_type(), 256, 16)));
        ggml_backend_buffer_set_usage(weights.tensor->buffer, GGML_BACKEND_BUFFER_USAGE_ANY); // as in a KV cache
        CHECK(!is_taken(dispatch, weights));
        CHECK(dispatch.runs() == 0);
    });
}

// rpc-server makes its nodes in this way, from the fields that a client sends.
TEST(a_node_that_only_has_a_tagged_nodes_op_params_is_left_to_ggml) {
    for_each_case([](const Case & c) {
        const Weights weights = c.weights(1, 16);
        const ggml_context_ptr context = new_context();
        Floats x(weights.tensor->ne[0], 0);
        ggml_tensor * input = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, weights.tensor->ne[0]);
        input->data = x.data();
        int calls = 0;
        const auto count = [](const ggml_paged_cpu_thread *, const ggml_tensor *, void * to) {
            ++*static_cast<int *>(to);
        };
        ggml_tensor * tagged = ggml_mul_mat(context.get(), weights.tensor, input);
        write_tag(*tagged, {count, &calls});
        ggml_tensor * received = ggml_mul_mat(context.get(), weights.tensor, input);
        std::memcpy(received->op_params, tagged->op_params, sizeof(tagged->op_params));

        CHECK(compute(context.get(), received, nullptr, 1) == Floats(16, 0) && calls == 0);
        compute(context.get(), tagged, nullptr, 1);
        CHECK(calls == 1);
    });
}

// Without its `extra`, ggml reads a repacked tensor as a plain one. So it stands for a fork with another layout.
TEST(ggml_keeps_weights_that_it_lays_out_in_another_way) {
    for_each_case([](const Case & c) {
        if (c.is_repacked()) {
            const Weights weights = c.weights(2, 16);
            std::memcpy(weights.tensor->data, weights.plain.data(), weights.plain.size());
            weights.tensor->extra = nullptr;
            MatmulDispatch dispatch;
            CHECK(!is_taken(dispatch, weights));
            CHECK(dispatch.describe().find(std::string("stock matmul for ") + ggml_type_name(c.type)) !=
                  std::string::npos);
        }
    });
}

#endif

} // namespace
