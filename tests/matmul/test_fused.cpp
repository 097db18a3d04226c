// Compares the fused ops with a reference in f64, and with ggml's own ops on graphs as llama.cpp builds them. Each test
// prints the names of the instruction sets that it ran. With EMULATED_ISA defined, it runs only that set.
#include "../c/harness.h"
#include "cpp/fused/fused_ops.h"
#include "cpp/matmul/trial.h"
#include "reference.h"

#include <array>
#include <functional>
#include <iostream>
#include <numeric>

#ifdef EMULATED_ISA
namespace ggml_paged::EMULATED_ISA {
extern const FusedKernels fused_kernels;
}
#endif

using namespace ggml_paged;
using namespace ggml_paged::testing;

namespace {

void for_each_isa(const std::function<void(const FusedKernels &)> & visit) {
#ifdef EMULATED_ISA
    const IsaBuild<FusedKernels> builds[] = {{Isa::EMULATED_ISA, &EMULATED_ISA::fused_kernels}};
#else
    const auto builds = fused_kernels_builds();
#endif
    for (const auto & [isa, kernels] : builds) {
        visit(*kernels);
        std::cout << name_of(isa) << "\n";
    }
}

Floats random_between(int64_t count, float low, float high) {
    Floats values(count);
    std::generate(values.begin(), values.end(), [&] { return std::uniform_real_distribution(low, high)(generator); });
    return values;
}

bool is_near(double actual, double expected) {
    return std::abs(actual - expected) <= 2e-6 * (1 + std::abs(expected));
}

double silu_of(double x) {
    return x / (1 + std::exp(-x));
}

struct DeltaNetInputs {
    static constexpr size_t columns = 8;
    static constexpr size_t tokens = 9;

    size_t size;
    size_t gates;
    Floats q = random_between(static_cast<int64_t>(tokens * size), -0.2F, 0.2F);
    Floats k = random_between(static_cast<int64_t>(tokens * size), -0.1F, 0.1F);
    Floats v = random_floats(tokens * columns);
    Floats gate = random_between(static_cast<int64_t>(tokens * gates), -1, 0);
    Floats beta = random_between(tokens, 0, 1);

    // Runs the kernel on some tokens, with the state in place.
    void run(const FusedKernels & kernels, size_t first, size_t end, Floats & state, Floats & result) const {
        kernels.delta_net({static_cast<int64_t>(size),
                           columns,
                           static_cast<int64_t>(end - first),
                           gates > 1,
                           {&q[first * size], size},
                           {&k[first * size], size},
                           {&v[first * columns], columns},
                           {&gate[first * gates], gates},
                           {&beta[first], 1},
                           {&result[first * columns], columns},
                           state.data(),
                           {{state.data(), 0}, 1}});
    }

    // Updates one column in f64, and returns its result.
    double step(size_t token, size_t column, double * state) const {
        double known = 0;
        for (size_t i = 0; i < size; ++i) {
            state[i] *= std::exp(double{gate[token * gates + i % gates]});
            known += state[i] * k[token * size + i];
        }
        double result = 0;
        for (size_t i = 0; i < size; ++i) {
            state[i] += k[token * size + i] * (v[token * columns + column] - known) * beta[token];
            result += state[i] * q[token * size + i];
        }
        return result / std::sqrt(size);
    }
};

TEST(the_delta_net_equals_the_reference_with_the_same_bits_in_any_batches) {
    for_each_isa([](const FusedKernels & kernels) {
        constexpr size_t columns = DeltaNetInputs::columns;
        constexpr size_t tokens = DeltaNetInputs::tokens;
        for (const auto & [size, gates] : {std::pair<size_t, size_t>(16, 1), {48, 48}, {128, 1}, {256, 256}}) {
            DeltaNetInputs inputs{size, gates};
            inputs.gate[4 * gates] = -200; // This forgets all.
            const Floats start = random_floats(static_cast<int64_t>(columns * size));
            Floats state = start;
            Floats result(tokens * columns);
            inputs.run(kernels, 0, tokens, state, result);
            std::vector<double> expected(start.begin(), start.end());
            for (size_t i = 0; i < result.size(); ++i) {
                CHECK(is_near(result[i], inputs.step(i / columns, i % columns, &expected[i % columns * size])));
            }
            CHECK(std::equal(state.begin(), state.end(), expected.begin(), is_near));

            Floats split_state = start;
            Floats split_result(result.size());
            for (const auto & [first, end] : {std::pair<size_t, size_t>(0, 1), {1, 3}, {3, 4}, {4, tokens}}) {
                inputs.run(kernels, first, end, split_state, split_result);
            }
            CHECK(split_state == state && split_result == result);
        }
    });
}

TEST(the_scan_equals_the_reference_with_the_same_bits_in_any_batches) {
    for_each_isa([](const FusedKernels & kernels) {
        constexpr size_t size = 48;
        constexpr size_t columns = 8;
        constexpr size_t tokens = 6;
        const Floats steps = {0.3F, -2, 25, -40, 1, 0};
        const Floats x = random_between(tokens * columns, -0.2F, 0.2F);
        const Floats b = random_between(tokens * size, -0.2F, 0.2F);
        const Floats c = random_between(tokens * size, -0.2F, 0.2F);
        const Floats start = random_floats(columns * size);
        const auto run = [&](size_t batch) {
            std::pair<Floats, Floats> state_and_result(start, tokens * columns);
            auto & [state, result] = state_and_result;
            for (size_t first = 0; first < tokens; first += batch) {
                kernels.scan({size,
                              columns,
                              static_cast<int64_t>(batch),
                              -0.5F,
                              {&steps[first], 1},
                              {&x[first * columns], columns},
                              {&b[first * size], size},
                              {&c[first * size], size},
                              {&result[first * columns], columns},
                              state.data(),
                              {{state.data(), 0}, 1}});
            }
            return state_and_result;
        };
        const auto whole = run(tokens);
        std::vector<double> state(start.begin(), start.end());
        for (size_t i = 0; i < tokens * columns; ++i) {
            const double dt = std::log1p(std::exp(double{steps[i / columns]}));
            double sum = 0;
            for (size_t j = 0; j < size; ++j) {
                double & value = state[i % columns * size + j];
                value = value * std::exp(-0.5 * dt) + b[i / columns * size + j] * dt * x[i];
                sum += value * c[i / columns * size + j];
            }
            CHECK(is_near(whole.second[i], sum));
        }
        CHECK(std::equal(whole.first.begin(), whole.first.end(), state.begin(), is_near));
        CHECK(run(1) == whole && run(3) == whole);
    });
}

TEST(the_convolution_the_norm_and_the_sum_equal_the_reference) {
    for_each_isa([](const FusedKernels & kernels) {
        constexpr size_t size = 48;
        constexpr size_t tokens = 5;
        Floats x = random_floats(tokens * size);
        x[7] = 300;
        x[8] = -300;
        const Floats weights = random_floats(4 * size);
        const Floats bias = random_floats(size);
        const Floats state = random_floats(3 * size);
        Floats new_states(state.size() * 2);
        Floats result(x.size());
        kernels.convolve({size,
                          0,
                          tokens,
                          {x.data(), size},
                          {result.data(), size},
                          weights.data(),
                          bias.data(),
                          state.data(),
                          {{new_states.data(), state.size()}, 2}});
        const auto input = [&](size_t at, size_t i) { return at < 3 ? state[3 * i + at] : x[(at - 3) * size + i]; };
        for (size_t i = 0; i < result.size(); ++i) {
            double sum = bias[i % size];
            for (size_t tap = 0; tap < 4; ++tap) {
                sum += double{input(i / size + tap, i % size)} * weights[i % size * 4 + tap];
            }
            CHECK(is_near(result[i], silu_of(sum)));
        }
        for (size_t i = 0; i < new_states.size(); ++i) {
            CHECK(new_states[i] == input(tokens - i / state.size() + i % 3, i / 3 % size));
        }

        kernels.normalise({size, 0.5F, 3, bias.data(), weights.data(), x.data(), result.data()});
        double squares = 0;
        std::for_each(bias.begin(), bias.end(), [&](double value) { squares += value * value; });
        for (size_t i = 0; i < size; ++i) {
            CHECK(is_near(result[i], bias[i] / std::sqrt(squares / size + 0.5) * 3 * weights[i] * silu_of(x[i])));
        }

        kernels.sum({size, 3, {state.data(), size}, {bias.data(), 2}, result.data()});
        for (size_t i = 0; i < size; ++i) {
            CHECK(is_near(result[i],
                          double{state[i]} * bias[0] + state[size + i] * bias[2] + state[2 * size + i] * bias[4]));
        }
    });
}

// A graph whose inputs have memory of their own, as a model's weights and caches do.
class Graph {
    ggml_context_ptr context_{ggml_init({256 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true})};

public:
    ggml_context * ctx = context_.get();

    // The same calls give the same values in each graph.
    ggml_tensor * input(std::array<int64_t, 4> shape, float low = -1, float high = 1) {
        ggml_tensor * tensor = ggml_new_tensor(ctx, GGML_TYPE_F32, 4, shape.data());
        generator.seed(buffers_.size());
        return fill(tensor, random_between(ggml_nelements(tensor), low, high).data());
    }

    ggml_tensor * table(const std::vector<int32_t> & rows) {
        return fill(ggml_new_tensor_1d(ctx, GGML_TYPE_I32, static_cast<int64_t>(rows.size())), rows.data());
    }

    void add(ggml_tensor * node) { ggml_build_forward_expand(graph_, node); }

    // Returns the values of `results` after the graph has run.
    std::vector<Floats> run(FusedOps & ops, const std::vector<ggml_tensor *> & results, int32_t threads,
                            int32_t drafts = 0, int32_t accepted = 0) {
        ggml_set_output(results[0]);
        add(results[0]);
        ops.rewrite(*graph_);
        const ggml_gallocr_ptr allocator(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
        CHECK(ggml_gallocr_alloc_graph(allocator.get(), graph_));
        ops.journal.expect(drafts);
        GgmlCpu().compute(graph_, threads);
        if (drafts > 0) {
            CHECK(ops.journal.is_complete());
            ops.journal.accept(accepted, *ops.delta_net.kernels, threads);
        }
        std::vector<Floats> values;
        values.reserve(results.size());
        for (const ggml_tensor * result : results) {
            values.emplace_back(floats_at(*result, 0), floats_at(*result, ggml_nelements(result)));
        }
        return values;
    }

private:
    ggml_tensor * fill(ggml_tensor * tensor, const void * values) {
        buffers_.emplace_back(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), ggml_nbytes(tensor)));
        ggml_backend_tensor_alloc(buffers_.back().get(), tensor, ggml_backend_buffer_get_base(buffers_.back().get()));
        ggml_backend_tensor_set(tensor, values, 0, ggml_nbytes(tensor));
        return tensor;
    }

    ggml_cgraph * graph_ = ggml_new_graph(ctx);
    std::vector<ggml_backend_buffer_ptr> buffers_;
};

// One recurrent layer on a cache of 5 cells, of which the batch has those from the second on.
struct Layer {
    static constexpr int64_t cells = 5;
    static constexpr int64_t size = 32;
    static constexpr int64_t key_heads = 2;
    static constexpr int64_t heads = 6;
    static constexpr int64_t channels = size * (2 * key_heads + heads);

    std::vector<int32_t> rows; // The row that each cell's state comes from.
    int64_t sequences;
    int64_t tokens;
    int64_t slots = 1;
    int64_t gates = 1;
    bool shows_state = false; // Another node reads a delta net's old state, or a scan's result too early.
    int32_t drafts = 0;
    int32_t accepted = 0;
    bool gathers_apart = false; // Older versions of llama.cpp gather the other sequences' states apart.

    int64_t written() const { return std::min(slots, tokens); }

    // Gathers the states, moves those that are not in the batch, and returns the others.
    ggml_tensor * gather(Graph & graph, ggml_tensor * cache) const {
        const size_t row = cache->nb[1];
        const int64_t others = static_cast<int64_t>(rows.size()) - sequences;
        if (gathers_apart) {
            ggml_tensor * own = ggml_get_rows(graph.ctx, cache, graph.table({rows.begin(), rows.begin() + sequences}));
            graph.add(own);
            graph.add(ggml_cpy(graph.ctx,
                               ggml_get_rows(graph.ctx, cache, graph.table({rows.begin() + sequences, rows.end()})),
                               ggml_view_2d(graph.ctx, cache, cache->ne[0], others, row, (1 + sequences) * row)));
            return own;
        }
        ggml_tensor * all = ggml_get_rows(graph.ctx, cache, graph.table(rows));
        graph.add(ggml_cpy(graph.ctx, ggml_view_2d(graph.ctx, all, cache->ne[0], others, row, sequences * row),
                           ggml_view_2d(graph.ctx, cache, cache->ne[0], others, row, (1 + sequences) * row)));
        return ggml_view_2d(graph.ctx, all, cache->ne[0], sequences, row, 0);
    }

    ggml_tensor * convolve(Graph & graph, ggml_tensor * cache) const {
        ggml_context * ctx = graph.ctx;
        const size_t row = cache->nb[1];
        ggml_tensor * state = ggml_reshape_3d(ctx, gather(graph, cache), 3, channels, sequences);
        ggml_tensor * joined =
            ggml_concat(ctx, state, ggml_transpose(ctx, graph.input({channels, tokens, sequences, 1})), 0);
        const size_t first = (tokens - written() + 1) * sizeof(float);
        if (slots == 1) {
            graph.add(ggml_cpy(ctx,
                               ggml_view_3d(ctx, joined, 3, channels, sequences, joined->nb[1], joined->nb[2], first),
                               ggml_view_2d(ctx, cache, 3 * channels, sequences, row, row)));
        } else {
            std::vector<int32_t> order(written());
            std::iota(order.rbegin(), order.rend(), 0);
            ggml_tensor * to = ggml_view_4d(ctx, cache, 3, slots, channels, sequences, cells * row, 12, row, row);
            ggml_tensor * from =
                ggml_view_4d(ctx, joined, 3, written(), channels, sequences, 4, joined->nb[1], joined->nb[2], first);
            graph.add(ggml_set_rows(ctx, to, from, graph.table(order)));
        }
        return ggml_silu(ctx, ggml_ssm_conv(ctx, joined, graph.input({4, channels, 1, 1})));
    }

    // Returns some heads of the convolution's result.
    ggml_tensor * part(Graph & graph, ggml_tensor * mixed, int64_t first, int64_t count) const {
        return ggml_view_4d(graph.ctx, mixed, size, count, tokens, sequences, size * 4, mixed->nb[1], mixed->nb[2],
                            first * size * 4);
    }

    // Copies the new states, which follow the result in `both`, to the cache.
    void store(Graph & graph, ggml_tensor * both, ggml_tensor * cache) const {
        const size_t row = cache->nb[1];
        graph.add(ggml_cpy(graph.ctx,
                           ggml_view_3d(graph.ctx, both, cache->ne[0], sequences, written(), row, sequences * row,
                                        tokens * sequences * heads * size * 4),
                           ggml_view_3d(graph.ctx, cache, cache->ne[0], sequences, written(), row, cells * row, row)));
    }

    // Returns the result and the two caches of a layer of Qwen 3.5.
    std::vector<Floats> run_delta_net(FusedOps & ops, int32_t threads) const {
        Graph graph;
        ggml_context * ctx = graph.ctx;
        ggml_tensor * inputs = graph.input({3 * channels, cells * slots, 1, 1});
        ggml_tensor * cache = graph.input({size * size * heads, cells * slots, 1, 1});
        ggml_tensor * mixed = convolve(graph, inputs);
        const auto unit = [&](ggml_tensor * x) { return ggml_scale(ctx, ggml_rms_norm(ctx, x, 1e-3F), 0.17F); };
        ggml_tensor * state = ggml_reshape_4d(ctx, gather(graph, cache), size, size, heads, sequences);
        ggml_tensor * gate = graph.input({gates, heads, tokens, sequences}, -0.3F, 0);
        ggml_tensor * beta = graph.input({1, heads, tokens, sequences}, 0, 1);
        ggml_tensor * both = ggml_gated_delta_net(ctx, unit(part(graph, mixed, 0, key_heads)),
                                                  unit(part(graph, mixed, key_heads, key_heads)),
                                                  part(graph, mixed, 2 * key_heads, heads), gate, beta, state, slots);
        store(graph, both, cache);
        const size_t token = both->nb[1];
        ggml_tensor * result =
            ggml_view_4d(ctx, both, size, heads, tokens, sequences, size * 4, token, tokens * token, 0);
        result = ggml_mul(ctx, ggml_rms_norm(ctx, result, 1e-3F), graph.input({size, 1, 1, 1}));
        result = ggml_mul(ctx, result, ggml_silu(ctx, graph.input({size, heads, tokens, sequences})));
        return graph.run(ops, {shows_state ? ggml_add(ctx, result, ggml_sum(ctx, state)) : result, inputs, cache},
                         threads, drafts, accepted);
    }

    // Does the same for a layer of Mamba 2. llama.cpp gathers all but the first state after the scan.
    std::vector<Floats> run_mamba(FusedOps & ops, int32_t threads) const {
        Graph graph;
        ggml_context * ctx = graph.ctx;
        ggml_tensor * inputs = graph.input({3 * channels, cells * slots, 1, 1});
        ggml_tensor * cache = graph.input({size * size * heads, cells * slots, 1, 1});
        ggml_tensor * mixed = convolve(graph, inputs);
        ggml_tensor * both = ggml_ssm_scan(
            ctx, ggml_reshape_4d(ctx, cache, size, size, heads, cells * slots),
            part(graph, mixed, 2 * key_heads, heads), graph.input({heads, tokens, sequences, 1}),
            graph.input({1, heads, 1, 1}, -1, 0), part(graph, mixed, 0, key_heads),
            part(graph, mixed, key_heads, key_heads), graph.table({rows.begin(), rows.begin() + sequences}), slots);
        graph.add(both);
        ggml_tensor * result = ggml_view_1d(ctx, both, size * heads * tokens * sequences, 0);
        if (shows_state) {
            graph.add(result = ggml_sqr(ctx, result));
        }
        const size_t row = cache->nb[1];
        const int64_t others = static_cast<int64_t>(rows.size()) - sequences;
        ggml_tensor * tail = ggml_get_rows(ctx, cache, ggml_view_1d(ctx, graph.table(rows), sequences + others - 1, 4));
        graph.add(ggml_cpy(ctx, ggml_view_2d(ctx, tail, cache->ne[0], others, row, (sequences - 1) * row),
                           ggml_view_2d(ctx, cache, cache->ne[0], others, row, (1 + sequences) * row)));
        store(graph, both, cache);
        return graph.run(ops, {ggml_neg(ctx, result), inputs, cache}, threads, drafts, accepted);
    }

    void check(FusedOps & ops, decltype(&Layer::run_mamba) run = &Layer::run_delta_net) const {
        FusedOps none(nullptr);
        const std::vector<Floats> theirs = (this->*run)(none, 1);
        const std::vector<Floats> ours = (this->*run)(ops, 1);
        CHECK(relative_difference(ours[0].data(), theirs[0].data(), ours[0].size()) < 1e-5);
        CHECK(ours[1] == theirs[1]);
        CHECK(std::equal(ours[2].begin(), ours[2].end(), theirs[2].begin(), is_near));
        CHECK((this->*run)(ops, 3) == ours);
    }
};

TEST(a_recurrent_layer_gives_ggmls_results_wherever_its_states_come_from) {
    const Layer layers[] = {
        {{1}, 1, 1},                  // The state stays in its cell.
        {{1, 2, 3}, 3, 2},            // So do three.
        {{2, 1}, 2, 1},               // Two swap their cells.
        {{1, 1, 1}, 3, 1},            // Two are forks of the first.
        {{3, 2, 4, 1}, 2, 3},         // Two that are not in the batch make way.
        {{1}, 1, 70, 1, Layer::size}, // Each key has a gate, and the tokens fill more than one tile.
        {{11, 7}, 2, 5, 3},           // The states are rolled back by 2 tokens and by 1.
        {{7, 6}, 2, 2, 3},            // They also swap their cells, and there are fewer tokens than slots.
        {{6}, 1, 1, 3},
        {{3, 2, 4, 1}, 2, 3, 1, 1, false, 0, 0, true},
    };
    for_each_isa([&](const FusedKernels & kernels) {
        for (const Layer & layer : layers) {
            FusedOps ops(&kernels);
            layer.check(ops);
            CHECK(ops.delta_net.runs == 2 && ops.convolution.runs == 2 && ops.norm.runs == 6);
            CHECK(ops.describe() == "; fused delta net, convolution");
            layer.check(ops, &Layer::run_mamba);
            CHECK(ops.scan.runs == 2);
        }
    });
}

TEST(accepted_drafts_leave_the_state_that_the_same_tokens_give_without_drafts) {
    for_each_isa([](const FusedKernels & kernels) {
        for (const auto run : {&Layer::run_delta_net, &Layer::run_mamba}) {
            for (const int32_t row : {1, 3}) { // The second state comes from another cell.
                for (int32_t accepted = 0; accepted <= 4; ++accepted) {
                    FusedOps ops(&kernels);
                    const std::vector<Floats> drafted = (Layer{{row}, 1, 5, 1, 1, false, 4, accepted}.*run)(ops, 3);
                    const std::vector<Floats> plain = (Layer{{row}, 1, 1 + accepted}.*run)(ops, 1);
                    CHECK(drafted[0] == (Layer{{row}, 1, 5}.*run)(ops, 1)[0]);
                    CHECK(drafted[1] == plain[1] && drafted[2] == plain[2]);
                }
            }
        }
    });
}

TEST(ggml_keeps_a_delta_net_whose_state_something_else_reads) {
    for_each_isa([](const FusedKernels & kernels) {
        FusedOps ops(&kernels);
        Layer{{1}, 1, 2, 1, 1, true}.check(ops);
        CHECK(ops.delta_net.runs == 0 && ops.convolution.runs == 2);
    });
}

TEST(ggml_keeps_a_scan_whose_result_is_read_before_its_state_is_stored) {
    for_each_isa([](const FusedKernels & kernels) {
        FusedOps ops(&kernels);
        Layer{{1}, 1, 2, 1, 1, true}.check(ops, &Layer::run_mamba);
        CHECK(ops.scan.runs == 0 && ops.convolution.runs == 2);
    });
}

// A kernel that takes the keys for the queries stands for a ggml whose op means something else.
TEST(ggml_keeps_a_delta_net_or_a_scan_that_it_computes_in_another_way) {
    static const FusedKernels * right = nullptr;
    for_each_isa([](const FusedKernels & kernels) {
        right = &kernels;
        FusedKernels other = kernels;
        other.delta_net = [](const DeltaNetTile & tile) {
            DeltaNetTile swapped = tile;
            std::swap(swapped.q, swapped.k);
            right->delta_net(swapped);
        };
        other.scan = [](const ScanTile & tile) {
            ScanTile swapped = tile;
            std::swap(swapped.b, swapped.c);
            right->scan(swapped);
        };
        FusedOps ops(&other);
        Layer{{1}, 1, 2}.check(ops);
        Layer{{1}, 1, 2}.check(ops, &Layer::run_mamba);
        CHECK(ops.delta_net.runs == 0 && ops.scan.runs == 0);
    });
}

TEST(the_sum_of_experts_has_ggmls_bits) {
    const auto sum = [](FusedOps & ops, int64_t experts, int64_t tokens, bool skips_one) {
        Graph graph;
        ggml_tensor * x = graph.input({16, 1, tokens, 1});
        ggml_tensor * ids =
            ggml_reshape_2d(graph.ctx, graph.table(std::vector<int32_t>(experts * tokens, 1)), experts, tokens);
        ggml_tensor * results = ggml_mul_mat_id(graph.ctx, graph.input({16, 272, 2, 1}), x, ids);
        ggml_tensor * weighted = ggml_mul(graph.ctx, results, graph.input({1, experts, tokens, 1}));
        ggml_tensor * total = nullptr;
        for (int64_t i = 0; i < experts; ++i) {
            const size_t offset = (skips_one && i == 1 ? 0 : i) * weighted->nb[1];
            ggml_tensor * one = ggml_view_2d(graph.ctx, weighted, 272, tokens, weighted->nb[2], offset);
            total = i > 0 ? ggml_add(graph.ctx, total, one) : one;
        }
        return graph.run(ops, {total}, 3);
    };
    for_each_isa([&](const FusedKernels & kernels) {
        FusedOps none(nullptr);
        FusedOps ops(&kernels);
        CHECK(sum(ops, 2, 1, false) == sum(none, 2, 1, false) && sum(ops, 8, 5, false) == sum(none, 8, 5, false));
        CHECK(sum(ops, 3, 2, true) == sum(none, 3, 2, true) && ops.expert_sum.runs == 2);
    });
}

} // namespace
