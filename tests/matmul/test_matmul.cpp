// Compares the matmul kernels with a plain reference, for each row of their table of formats.
#include "../c/harness.h"
#include "cases.h"
#include "cpp/llama/exact/store_key.h"
#include "cpp/matmul/dispatch.h"
#include "cpp/matmul/trial.h"

using namespace ggml_paged;
using namespace ggml_paged::testing;

namespace {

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
