// Times our matmul beside ggml's on one shape and type of weights, and prints a line of JSON for each number of tokens.
// `ggml-paged bench matmul` runs it once for each row of its table.
//
//     ggml-paged-bench-matmul TYPE ROWS DIM EXPERTS EXPERTS_PER_TOKEN THREADS ROUNDS TOKENS...
//     ggml-paged-bench-matmul types    lists the type of each weight format that our kernels read on this CPU
//
// Both sides read the same weights, which are in the buffer that llama.cpp would choose, and so repacked where ggml
// repacks. A timing covers several matmuls in one graph, as in a model. Each has weights of its own, and the CPU's
// caches are flushed first. The time includes quantising the activations.
#include "cpp/bench/machine.h"
#include "cpp/bench/program.h"
#include "cpp/common/extra_buffers.h"
#include "cpp/common/ggml_types.h"
#include "cpp/common/stopwatch.h"
#include "cpp/matmul/dispatch.h"
#include "cpp/matmul/trial.h"

#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

using namespace ggml_paged;

namespace {

struct Shape {
    ggml_type type;
    int64_t rows;
    int64_t dim;
    int64_t experts; // This is 0 for a MUL_MAT.
    int64_t experts_per_token;

    int64_t matrix_bytes() const { return rows * static_cast<int64_t>(ggml_row_size(type, dim)); }
    int64_t operations(int64_t tokens) const {
        return 2 * rows * dim * tokens * std::max<int64_t>(experts_per_token, 1);
    }
};

// Enough layers are timed together that they hold this many bytes or take this many operations.
constexpr int64_t timed_bytes = int64_t{128} << 20;
constexpr int64_t timed_operations = int64_t{8} << 30;
constexpr size_t max_layers = 64;

ggml_context_ptr new_context() {
    return ggml_context_ptr(
        ggml_init({8 * max_layers * ggml_tensor_overhead() + 2 * ggml_graph_overhead(), nullptr, true}));
}

ggml_backend_buffer_ptr allocate(ggml_context * ctx, ggml_backend_buffer_type_t type) {
    ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors_from_buft(ctx, type));
    if (!buffer) {
        throw std::bad_alloc();
    }
    return buffer;
}

class Benchmark {
public:
    // NOLINTNEXTLINE(bugprone-random-generator-seed): the same inputs in each run
    Benchmark(const Shape & shape, int32_t threads) : s_(shape), machine_(backend_.get(), threads) {
        ggml_backend_cpu_set_n_threads(backend_.get(), threads);
        const int64_t layer_bytes = s_.matrix_bytes() * std::max<int64_t>(s_.experts, 1);
        while (layers_.size() < std::min<size_t>(ceil_div(timed_bytes, layer_bytes), max_layers)) {
            layers_.push_back(new_weights(context_.get()));
        }
        buffer_ = allocate(context_.get(), buffer_type());
        ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        fill_weights();
    }

    void print_times(int64_t tokens, int32_t rounds) {
        const ggml_context_ptr context = new_context();
        const Inputs inputs = new_inputs(context.get(), tokens);
        const size_t layers = std::min<size_t>(layers_.size(), ceil_div(timed_operations, s_.operations(tokens)));
        ggml_cgraph * stock = new_graph(context.get(), inputs, layers);
        ggml_cgraph * ours = new_graph(context.get(), inputs, layers);
        const ggml_backend_buffer_ptr buffer = allocate(context.get(), ggml_backend_cpu_buffer_type());
        const int64_t matrices = fill_inputs(inputs);
        share_one_result(stock);
        share_one_result(ours);
        for (int i = 0; i < ggml_graph_n_nodes(ours); ++i) {
            dispatch_.take_if_faster(*ggml_graph_node(ours, i));
        }

        // The first run of each side commits its memory.
        const int64_t earlier_runs = dispatch_.runs();
        seconds(stock);
        seconds(ours);
        std::cout << R"({"tokens": )" << tokens << R"(, "kernel": ")"
                  << (dispatch_.runs() > earlier_runs ? dispatch_.kernel_name() : "ggml") << R"(", "buffer": ")"
                  << ggml_backend_buffer_name(buffer_.get()) << R"(", "bytes": )" << matrices * s_.matrix_bytes()
                  << R"(, "operations": )" << s_.operations(tokens) << R"(, "difference": )"
                  << relative_difference(result_of(ours), result_of(stock), ggml_nelements(ggml_graph_node(ours, 0)))
                  << R"(, "rounds": [)";
        for (int32_t round = 0; round < rounds; ++round) {
            std::cout << (round > 0 ? ", " : "") << R"({"stock": )" << seconds(stock) << R"(, "paged": )"
                      << seconds(ours) << "}";
        }
        std::cout << R"(], "bytes_per_second": )" << bytes_per_second() << R"(, "operations_per_second": )"
                  << (ggml_is_quantized(s_.type) ? machine_.byte_operations_per_second() : machine_.flops_per_second())
                  << "}\n"
                  << std::flush;
    }

private:
    struct Inputs {
        ggml_tensor * x;
        ggml_tensor * ids; // This is null for a MUL_MAT.
    };

    ggml_tensor * new_weights(ggml_context * ctx) const {
        return ggml_new_tensor_3d(ctx, s_.type, s_.dim, s_.rows, std::max<int64_t>(s_.experts, 1));
    }

    Inputs new_inputs(ggml_context * ctx, int64_t tokens) const {
        if (s_.experts == 0) {
            return {ggml_new_tensor_2d(ctx, GGML_TYPE_F32, s_.dim, tokens), nullptr};
        }
        return {ggml_new_tensor_3d(ctx, GGML_TYPE_F32, s_.dim, 1, tokens),
                ggml_new_tensor_2d(ctx, GGML_TYPE_I32, s_.experts_per_token, tokens)};
    }

    static ggml_tensor * multiply(ggml_context * ctx, ggml_tensor * weights, const Inputs & inputs) {
        return inputs.ids != nullptr ? ggml_mul_mat_id(ctx, weights, inputs.x, inputs.ids)
                                     : ggml_mul_mat(ctx, weights, inputs.x);
    }

    ggml_cgraph * new_graph(ggml_context * ctx, const Inputs & inputs, size_t layers) const {
        ggml_cgraph * graph = ggml_new_graph(ctx);
        for (size_t layer = 0; layer < layers; ++layer) {
            ggml_build_forward_expand(graph, multiply(ctx, layers_[layer], inputs));
        }
        return graph;
    }

    // All the layers write to the same memory, as they do in a model.
    static void share_one_result(ggml_cgraph * graph) {
        for (int i = 1; i < ggml_graph_n_nodes(graph); ++i) {
            ggml_graph_node(graph, i)->data = ggml_graph_node(graph, 0)->data;
        }
    }

    // Returns the first of the CPU's extra buffer types that supports the matmul, as llama.cpp chooses it.
    ggml_backend_buffer_type_t buffer_type() const {
        const auto extra_types = extra_buffer_types_for(s_.type, s_.dim, s_.rows, s_.experts);
        return extra_types.empty() ? ggml_backend_cpu_buffer_type() : extra_types.front();
    }

    void fill_normal(float * values, int64_t count) {
        std::generate_n(values, count,
                        [&, normal = std::normal_distribution<float>()]() mutable { return normal(random_); });
    }

    // Quantising is slow, so a few rows are repeated.
    void fill_weights() {
        constexpr int64_t rows = 37;
        std::vector<float> values(rows * s_.dim);
        fill_normal(values.data(), rows * s_.dim);
        const size_t period = rows * ggml_row_size(s_.type, s_.dim);
        std::vector<char> bytes(ggml_nbytes(layers_[0]) + period);
        const std::vector<float> importance(s_.dim, 1);
        ggml_quantize_chunk(s_.type, values.data(), bytes.data(), 0, rows, s_.dim, importance.data());
        for (size_t at = period; at + period <= bytes.size(); at += period) {
            std::memcpy(&bytes[at], bytes.data(), period);
        }
        ggml_backend_tensor_set(layers_[0], bytes.data(), 0, ggml_nbytes(layers_[0]));
        for (size_t layer = 1; layer < layers_.size(); ++layer) {
            std::memcpy(layers_[layer]->data, layers_[0]->data, ggml_nbytes(layers_[0]));
        }
    }

    // Routes each token to random experts. Returns how many matrices a layer reads.
    int64_t fill_inputs(const Inputs & inputs) {
        fill_normal(static_cast<float *>(inputs.x->data), ggml_nelements(inputs.x));
        if (inputs.ids == nullptr) {
            return 1;
        }
        std::vector<int32_t> experts(s_.experts);
        std::iota(experts.begin(), experts.end(), 0);
        auto * const ids = static_cast<int32_t *>(inputs.ids->data);
        int32_t * end = ids;
        for (int64_t token = 0; token < inputs.ids->ne[1]; ++token) {
            end = std::sample(experts.begin(), experts.end(), end, s_.experts_per_token, random_);
        }
        return std::count_if(experts.begin(), experts.end(),
                             [&](int32_t id) { return std::find(ids, end, id) != end; });
    }

    static const float * result_of(ggml_cgraph * graph) { return ggml_get_data_f32(ggml_graph_node(graph, 0)); }

    double bytes_per_second() const {
        return std::max(machine_.bytes_per_second(layers_, 1), machine_.bytes_per_second(layers_, 4));
    }

    // Returns the time that one matmul takes.
    double seconds(ggml_cgraph * graph) const {
        machine_.flush();
        const double start = now_in_seconds();
        if (ggml_backend_graph_compute(backend_.get(), graph) != GGML_STATUS_SUCCESS) {
            fail(GGML_PAGED_INTERNAL, "ggml could not compute the graph");
        }
        return (now_in_seconds() - start) / ggml_graph_n_nodes(graph);
    }

    Shape s_;
    ggml_backend_ptr backend_{ggml_backend_cpu_init()};
    Machine machine_;
    MatmulDispatch dispatch_;
    std::mt19937 random_;
    ggml_context_ptr context_ = new_context();
    ggml_backend_buffer_ptr buffer_;
    std::vector<ggml_tensor *> layers_;
};

void run(const std::vector<std::string> & arguments) {
    if (arguments.size() == 1 && arguments[0] == "types") {
        const auto builds = weight_formats_builds();
        for (const WeightFormat & format : builds.empty() ? WeightFormats{} : *builds.front().code) {
            if (format.type != GGML_TYPE_COUNT) {
                std::cout << ggml_type_name(format.type) << "\n";
            }
        }
        return;
    }
    constexpr size_t first_tokens = 7;
    if (arguments.size() <= first_tokens) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "expected TYPE ROWS DIM EXPERTS EXPERTS_PER_TOKEN THREADS ROUNDS TOKENS...");
    }
    const auto number = [&](size_t index) { return std::stoi(arguments[index]); };
    const Shape shape = {type_named(arguments[0].c_str(), "type"), number(1), number(2), number(3), number(4)};
    Benchmark benchmark(shape, resolve_threads(number(5)));
    for (size_t i = first_tokens; i < arguments.size(); ++i) {
        benchmark.print_times(number(i), number(6));
    }
}

} // namespace

int main(int argc, char ** argv) {
    return run_program(run, argc, argv);
}
