// Tests the attention and matmul kernels of each instruction set. It links no ggml, so that test_kernel_builds.py can
// build it quickly for another CPU. Each test prints the kernels that it ran.
#include "cpp/attention/cpu/runner.h"
#include "cpp/matmul/float_matmul.h"
#include "random_rows.h"
#include "tests/c/harness.h"

#include <functional>
#include <thread>

using namespace ggml_paged;

namespace {

using Type = Rows::Type;
using Floats = std::vector<float>;

constexpr int32_t kv_heads = 2;

struct Case {
    std::vector<Length> lengths = {{1, 1}, {17, 7}, {70, 2}, {300, 1}};
    int32_t group = 3;
    int32_t k_dim = 64;
    int32_t v_dim = 64;
    Type k_type = Type::f16;
    Type v_type = Type::f16;
    int32_t threads = 3;
    int32_t window = 0;
    int32_t chunk = 0;
    bool causal = true;
    bool options = false;    // a soft cap, ALiBi and sinks
    bool tuned_only = false; // If set, the test fails when a kernel falls back on ggml's conversion to f32.
    bool exact = false;
    int32_t unused_queries = 0;
    int32_t first_cell = 0;

    std::unique_ptr<TaskRunner> plan(const char * kernel) const {
        const SequenceList list(lengths, first_cell);
        Shape shape{};
        shape.queries = list.queries() + unused_queries;
        shape.cells = list.cells;
        shape.heads = kv_heads * group;
        shape.kv_heads = kv_heads;
        shape.group = group;
        shape.k_dim = k_dim;
        shape.v_dim = v_dim;
        shape.window = window;
        shape.chunk = chunk;
        shape.threads = threads;
        shape.causal = causal;
        shape.exact = exact;
        return std::make_unique<TaskRunner>(shape, kernel);
    }

    Floats run(TaskRunner & plan) const {
        const SequenceList list(lengths, first_cell);
        plan.set(list.batch());
        const Shape & shape = plan.shape();
        const RandomRows k(k_type, k_dim, kv_heads, list, first_cell, 1);
        const RandomRows v(v_type, v_dim, kv_heads, list, first_cell, 2);
        const size_t rows = static_cast<size_t>(shape.queries) * shape.heads;
        Floats q(rows * k_dim);
        // Each q is seeded by its position, so that a query is the same in any batch.
        const auto floats = static_cast<ptrdiff_t>(shape.heads) * k_dim;
        for (int32_t row = 0; row < list.queries(); ++row) {
            std::minstd_rand random(list.batch().query_positions[row] + 1);
            std::generate_n(q.begin() + row * floats, floats,
                            [&] { return std::uniform_real_distribution<float>(-6, 6)(random); });
        }
        const Floats per_head(shape.heads, 0.02F);
        Floats result(rows * v_dim, NAN);

        Operands operands{};
        operands.q = reinterpret_cast<const char *>(q.data());
        operands.q_head_stride = sizeof(float) * k_dim;
        operands.q_row_stride = operands.q_head_stride * shape.heads;
        operands.k = k.rows;
        operands.v = v.rows;
        if (tuned_only && plan.kernel_name() != std::string("reference")) {
            operands.k.to_float = operands.v.to_float = [](const void *, float *, int64_t) { CHECK(!"tuned"); };
        }
        operands.scale = 0.3F;
        operands.softcap = options ? 5 : 0;
        operands.slopes = operands.sinks = options ? per_head.data() : nullptr;
        operands.result = result.data();

        std::vector<std::thread> workers(threads);
        for (int32_t i = 0; i < threads; ++i) {
            workers[i] = std::thread([&, i] { plan.run(operands, i, threads); });
        }
        for (std::thread & worker : workers) {
            worker.join();
        }
        return result;
    }

    Floats run(const char * kernel) const { return run(*plan(kernel)); }
};

void for_each_kernel(const std::function<void(const char *)> & visit) {
    for (const Kernel & kernel : available_kernels()) {
        if (kernel.run != nullptr) {
            visit(kernel.name);
            puts(kernel.name);
        }
    }
}

void compare(const Case & c) {
    const Floats expected = c.run("reference");
    const float tolerance = c.k_type == Type::q8_0 || c.k_type == Type::q4_0 ? 2e-4F : 1e-5F;
    for_each_kernel([&](const char * kernel) {
        const Floats actual = c.run(kernel);
        for (size_t i = 0; i < actual.size(); ++i) {
            CHECK(std::abs(actual[i] - expected[i]) < tolerance);
        }
    });
}

TEST(any_group_size_matches) {
    Case c;
    c.lengths = {{40, 4}, {150, 1}};
    for (const Type type : {Type::f16, Type::q4_0}) {
        c.k_type = c.v_type = type;
        for (c.group = 1; c.group <= 17; c.group += c.group < 9 ? 1 : 2) {
            compare(c);
        }
    }
}

TEST(any_head_size_matches) {
    Case c;
    for (const int32_t dim : {1, 8, 20, 40, 72, 80, 576}) {
        c.k_dim = c.v_dim = dim;
        c.k_type = dim == 576 ? Type::q8_0 : Type::f16;
        c.tuned_only = dim % 16 == 0;
        compare(c);
    }
}

TEST(k_and_v_may_differ_in_width_and_type_on_the_tuned_path) {
    Case c;
    c.lengths = {{17, 7}, {140, 1}};
    c.k_dim = 96;
    c.v_dim = 32;
    const auto types = {Type::f32, Type::f16, Type::bf16, Type::q8_0, Type::q4_0, Type::other};
    for (const Type k_type : types) {
        for (const Type v_type : types) {
            c.k_type = k_type;
            c.v_type = v_type;
            c.tuned_only = k_type != Type::other && v_type != Type::other;
            compare(c);
        }
    }
}

TEST(each_option_matches) {
    for (const auto & set : std::initializer_list<std::function<void(Case &)>>{
             [](Case & c) { c.window = 37; }, [](Case & c) { c.chunk = 23; }, [](Case & c) { c.causal = false; }}) {
        for (const Type type : {Type::f16, Type::q8_0}) {
            Case c;
            c.options = true;
            c.k_type = type;
            set(c);
            compare(c);
        }
    }
}

TEST(cascade_attention_over_a_shared_prefix_matches) {
    for (const int32_t sequences : {2, 9}) {
        Case c;
        c.lengths.assign(sequences, {540, 2, 528});
        c.lengths[0].shared = 0;
        compare(c);
    }
}

TEST(unwritten_rows_never_reach_a_sum) {
    Case c;
    c.lengths = {{17, 17}, {17, 1}};
    for (const Type type : {Type::f16, Type::q8_0, Type::other}) {
        c.k_type = c.v_type = type;
        compare(c);
    }
}

TEST(a_block_past_2_to_the_31_elements_reads_as_block_0_does) {
    const Case near;
    Case far;
    far.first_cell = static_cast<int32_t>((int64_t{1} << 31) / kv_heads / far.k_dim);
    for_each_kernel([&](const char * kernel) { CHECK(far.run(kernel) == near.run(kernel)); });
}

// The keys of one tile of 192 queries are split in two, and the first query attends to none of the second split.
TEST(a_split_in_which_a_query_sees_no_key_adds_nothing) {
    Case c;
    c.lengths = {{600, 192}};
    c.group = 1;
    c.k_dim = c.v_dim = 16;
    c.threads = 8;
    c.window = 340;
    compare(c);
}

TEST(queries_of_1_7_and_33_tokens_match_in_1_and_4_splits) {
    Case c;
    c.lengths = {{1051, 1}, {1100, 7}, {1033, 33}};
    c.group = 1;
    c.k_dim = c.v_dim = 16;
    for (const int32_t threads : {1, 32}) {
        c.threads = threads;
        compare(c);
    }
}

TEST(padded_queries_read_nothing_and_give_zeros) {
    Case c;
    c.lengths = {{0, 1}, {0, 20}, {5, 0}};
    c.unused_queries = 3;
    for_each_kernel([&](const char * kernel) {
        const Floats result = c.run(kernel);
        CHECK(!result.empty() && result == Floats(result.size(), 0));
    });
}

TEST(a_small_batch_after_a_large_one_equals_a_fresh_run) {
    Case large;
    large.lengths = {{1100, 9}, {900, 1}, {600, 1, 592}};
    Case small;
    small.lengths = {{530, 1}, {20, 8}};
    for_each_kernel([&](const char * kernel) {
        const auto used = large.plan(kernel);
        large.run(*used);
        CHECK(small.run(*used) == small.run(*large.plan(kernel)));
    });
}

// The last query runs alone, and then among other queries, in decode and prefill tasks and on several numbers of
// threads.
TEST(exact_mode_gives_a_query_the_same_bits_in_any_task) {
    for (const Type type : {Type::f16, Type::q8_0, Type::other}) {
        Case c;
        c.exact = true;
        c.k_type = c.v_type = type;
        c.k_dim = c.v_dim = type == Type::f16 ? 40 : 32;
        c.options = type == Type::q8_0;
        c.window = type == Type::other ? 600 : 0;
        c.lengths = {{1030, 9}};
        compare(c);
        for_each_kernel([&](const char * kernel) {
            c.lengths = {{1030, 1}};
            const Floats alone = c.run(kernel);
            for (const auto & [queries, threads] : {std::pair(9, 1), {9, 4}, {3, 2}}) {
                c.lengths = {{1030, queries}};
                c.threads = threads;
                const Floats among = c.run(kernel);
                CHECK(std::equal(alone.rbegin(), alone.rend(), among.rbegin()));
            }
        });
    }
}

void check_matmul(FloatKernel kernel, Type type, ggml_type weight_type, int32_t dim) {
    constexpr int32_t columns = 7;
    constexpr int32_t rows = 80;
    const RandomRows random_weights(type, dim, 1, SequenceList({{16, 1}}), 0, 1);
    const Rows & weights = random_weights.rows;
    Floats x(size_t{rows} * dim);
    std::mt19937 random(dim);
    std::generate(x.begin(), x.end(), [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
    const auto multiply = [&](int64_t first, int64_t last, const float * from, int64_t count) {
        Floats result(count * columns, NAN);
        kernel({weights.data, weights.cell_stride, weight_type, dim, first, last, from, static_cast<size_t>(dim), count,
                result.data(), columns});
        return result;
    };
    const Floats all = multiply(0, columns, x.data(), rows);
    Floats w(dim);
    for (int64_t i = 0; i < int64_t{rows} * columns; ++i) {
        const float * row = &x[i / columns * dim];
        const int64_t column = i % columns;
        weights.to_float(weights.data + column * weights.cell_stride, w.data(), dim);
        CHECK(std::abs(all[i] - std::inner_product(w.begin(), w.end(), row, 0.0)) < 1e-5);
        CHECK(multiply(column, column + 1, row, 1)[column] == all[i]);
    }
}

TEST(a_matmul_is_right_and_the_same_bits_in_any_tile) {
    for (const auto & [isa, kernel] : float_kernel_builds()) {
        for (const int32_t dim : {3, 8, 16, 19, 64, 77}) {
            check_matmul(*kernel, Type::f16, GGML_TYPE_F16, dim);
            check_matmul(*kernel, Type::bf16, GGML_TYPE_BF16, dim);
            check_matmul(*kernel, Type::f32, GGML_TYPE_F32, dim);
        }
        puts(name_of(isa));
    }
}

} // namespace
