// Tests the graph pass that fuses a matmul with the nodes after it, and that shares quantised activations.
#include "../c/harness.h"
#include "cases.h"
#include "cpp/matmul/trial.h"

#include <optional>

using namespace ggml_paged;
using namespace ggml_paged::testing;

namespace {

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

} // namespace
