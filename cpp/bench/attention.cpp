// Times the paged op beside ggml_flash_attn_ext on one shape. It prints a line of JSON when it is ready, and then times
// a round for each line of its input, so that several can take turns. `ggml-paged bench attention` and `make
// cuda-check` run it for each row of their tables.
//
// The paged op reads blocks of 16 in shuffled order, and its time includes planning. Stock reads the same tokens from
// contiguous memory: a sequence after another, as in llama.cpp's split cache, or if they share a prefix, one copy of it
// under a mask, as in the unified cache. The two take turns. The processor's caches are flushed before each turn. On a
// card a turn goes round several layers instead, which together must not fit its cache, and plans once as a model does.
#include "cpp/bench/machine.h"
#include "cpp/common/ggml_types.h"
#include "cpp/common/threads.h"
#include "ggml_paged/cuda.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

using namespace ggml_paged;

namespace {

constexpr int32_t block_size = 16;
constexpr int32_t checked_queries = 4;

// Each is an argument, as NAME=VALUE.
struct Settings {
    int32_t sequences = 1;
    int32_t context = 256;
    int32_t queries = 1; // of each sequence
    int32_t heads = 1;
    int32_t kv_heads = 1;
    int32_t dim = 64;
    int32_t shared = 0; // tokens with which every sequence starts
    int32_t idle = 0;   // tokens of one more sequence, which has no query
    int32_t threads = 0;
    int32_t layers = 1;  // each with KV of its own
    int32_t repeats = 1; // of all the layers, in one turn
    std::string type = "f16";
    std::string device = "CPU"; // ggml's name

    explicit Settings(const std::vector<std::string> & arguments) {
        const std::map<std::string, int32_t *> numbers = {
            {"sequences", &sequences}, {"context", &context}, {"queries", &queries}, {"heads", &heads},
            {"kv_heads", &kv_heads},   {"dim", &dim},         {"shared", &shared},   {"threads", &threads},
            {"idle", &idle},           {"layers", &layers},   {"repeats", &repeats}};
        for (const std::string & argument : arguments) {
            const std::string name = argument.substr(0, argument.find('='));
            const std::string value = argument.substr(argument.find('=') + 1);
            if (name == "type" || name == "device") {
                (name == "type" ? type : device) = value;
            } else if (numbers.count(name) > 0) {
                *numbers.at(name) = std::stoi(value);
            } else {
                fail(GGML_PAGED_INVALID_ARGUMENT, "there is no setting ", name);
            }
        }
        threads = resolve_threads(threads);
    }

    int64_t slots() const { return shared + int64_t{sequences} * (context - shared); }
};

void check(bool succeeded) {
    if (!succeeded) {
        throw std::runtime_error(ggml_paged_last_error());
    }
}

using PlanPointer = std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)>;

PlanPointer create_plan(const ggml_paged_plan_params & params) {
    ggml_paged_plan * plan = nullptr;
    check(ggml_paged_plan_create(&params, &plan) == GGML_PAGED_OK);
    return {plan, ggml_paged_plan_free};
}

// JSON has no NaN.
double finite(double value) {
    return std::fmin(value, 1e9);
}

class Benchmark {
public:
    explicit Benchmark(const Settings & settings)
        : s_(settings), type_(type_named(s_.type.c_str(), "type")),
          backend_(ggml_backend_init_by_name(s_.device.c_str(), nullptr)),
          places_((s_.slots() + s_.idle) / block_size) {
        if (!backend_) {
            fail(GGML_PAGED_UNSUPPORTED, "ggml has no device ", s_.device);
        }
        std::iota(places_.begin(), places_.end(), 0);
        std::shuffle(places_.begin(), places_.end(), random_);
        make_plan();
        make_graphs();
        fill_q_and_mask();
        fill_kv();
    }

    void print_summary() {
        // A side's first turn commits its memory, and ggml-cuda captures its graph in the second.
        for (int i = 0; i < (on_cpu() ? 1 : 2); ++i) {
            time_paged(shuffled_tables_);
            time_stock();
        }
        std::cout << R"({"kernel": ")" << ggml_paged_plan_kernel(plan_.get()) << R"(", "threads": )" << s_.threads
                  << R"(, "kv_bytes": )" << 2 * ggml_nbytes(stock_.kv[0]) << R"(, "difference": )"
                  << finite(difference());
        if (on_cpu()) {
            const std::vector<float> expected = last_results();
            std::cout << R"(, "error": )" << finite(error(paged_, expected)) << R"(, "stock_error": )"
                      << finite(error(stock_, expected));
        }
        std::cout << "}\n" << std::flush;
    }

    // Times are in seconds. With its blocks in order, the op reads the same memory through another table.
    void print_round() {
        std::cout << R"({"stock": )" << time_stock() << R"(, "paged": )" << time_paged(shuffled_tables_);
        if (machine_) {
            std::cout << R"(, "in_order": )" << time_paged(ordered_tables_) << R"(, "flops_per_second": )"
                      << machine_->flops_per_second() << R"(, "bytes_per_second": [)";
            for (const size_t streams : {1, 2, 4, 8}) {
                std::cout << (streams > 1 ? ", " : "") << machine_->bytes_per_second(paged_.kv, streams);
            }
            std::cout << "]";
        }
        std::cout << "}\n" << std::flush;
    }

private:
    struct Side {
        std::vector<ggml_tensor *> kv; // K and V of each layer in turn
        ggml_tensor * result = nullptr;
        ggml_cgraph * graph = nullptr;
    };

    bool on_cpu() const { return ggml_backend_is_cpu(backend_.get()); }

    double time_paged(const std::vector<int32_t> & block_tables) {
        return seconds(paged_, [&] {
            set_batch(block_tables);
            check(tables_ == nullptr || ggml_paged_cuda_write_tables(plan_.get(), tables_) == GGML_PAGED_OK);
        });
    }

    double time_stock() {
        return seconds(stock_, [] {});
    }

    // The root mean square difference of the two results, over that of ours.
    double difference() const {
        std::vector<float> ours(ggml_nelements(q_));
        std::vector<float> theirs(ours.size());
        ggml_backend_tensor_get(paged_.result, ours.data(), 0, ggml_nbytes(q_));
        ggml_backend_tensor_get(stock_.result, theirs.data(), 0, ggml_nbytes(q_));
        double squares = 0;
        double scale = 0;
        for (size_t i = 0; i < ours.size(); ++i) {
            squares += std::pow(ours[i] - theirs[i], 2);
            scale += std::pow(ours[i], 2);
        }
        return std::sqrt(squares / scale);
    }

    // The results of the last few queries by the reference kernel, which sums in f64.
    std::vector<float> last_results() const {
        ggml_paged_plan_params params = plan_params();
        const int64_t skipped = std::max(0, params.queries - checked_queries);
        params.queries -= static_cast<int32_t>(skipped);
        params.kernel = "reference";
        const PlanPointer plan = create_plan(params);
        std::vector<int32_t> q_lens(s_.sequences);
        for (int64_t query = skipped; query < skipped + params.queries; ++query) {
            ++q_lens[query / s_.queries];
        }
        set_tables(*plan, shuffled_tables_, q_lens);

        ggml_paged_arrays arrays;
        ggml_paged_arrays_defaults(&arrays, sizeof(arrays));
        arrays.q = static_cast<const float *>(q_->data) + skipped * s_.heads * s_.dim;
        arrays.k = paged_.kv.end()[-2]->data;
        arrays.v = paged_.kv.back()->data;
        arrays.k_type = arrays.v_type = s_.type.c_str();
        std::vector<float> results(static_cast<size_t>(params.queries) * s_.heads * s_.dim);
        check(ggml_paged_attention_compute(plan.get(), &arrays, results.data()) == GGML_PAGED_OK);
        return results;
    }

    // The largest, over the largest value.
    static double error(const Side & side, const std::vector<float> & last_results) {
        const float * actual =
            static_cast<const float *>(side.result->data) + ggml_nelements(side.result) - last_results.size();
        float error = 0;
        float scale = 0;
        for (const float expected : last_results) {
            error = std::max(error, std::abs(*actual++ - expected));
            scale = std::max(scale, std::abs(expected));
        }
        return error / scale;
    }

    // Where a token lies in stock's KV.
    int64_t stock_slot(int32_t sequence, int32_t key) const {
        return key + (key < s_.shared ? 0 : int64_t{sequence} * (s_.context - s_.shared));
    }

    int64_t pool_slots() const { return s_.slots() + s_.idle; }
    int32_t table_blocks() const { return std::max(s_.context, s_.idle) / block_size; }

    ggml_paged_plan_params plan_params() const {
        ggml_paged_plan_params params;
        ggml_paged_plan_defaults(&params, sizeof(params));
        params.queries = s_.sequences * s_.queries;
        params.slots = static_cast<int32_t>(pool_slots());
        params.heads = s_.heads;
        params.kv_heads = s_.kv_heads;
        params.k_dim = params.v_dim = s_.dim;
        params.threads = s_.threads;
        return params;
    }

    void make_plan() {
        ggml_paged_plan_params params = plan_params();
        if (on_cpu()) {
            ggml_backend_cpu_set_n_threads(backend_.get(), s_.threads);
            machine_ = std::make_unique<Machine>(backend_.get(), s_.threads);
        } else {
            check(ggml_paged_cuda_device_of(ggml_backend_get_device(backend_.get()), &params.cuda_device) ==
                  GGML_PAGED_OK);
        }
        plan_ = create_plan(params);
        for (int32_t sequence = 0; sequence < s_.sequences + (s_.idle > 0 ? 1 : 0); ++sequence) {
            const bool idle = sequence == s_.sequences;
            for (int32_t key = 0; key < (idle ? s_.idle : s_.context); key += block_size) {
                const int64_t block = (idle ? s_.slots() + key : stock_slot(sequence, key)) / block_size;
                ordered_tables_.push_back(static_cast<int32_t>(block));
                shuffled_tables_.push_back(places_[block]);
            }
            ordered_tables_.resize(static_cast<size_t>(sequence + 1) * table_blocks());
            shuffled_tables_.resize(ordered_tables_.size());
        }
        set_batch(shuffled_tables_);
    }

    void set_batch(const std::vector<int32_t> & block_tables) {
        set_tables(*plan_, block_tables, std::vector<int32_t>(s_.sequences, s_.queries));
    }

    void set_tables(ggml_paged_plan & plan, const std::vector<int32_t> & block_tables,
                    std::vector<int32_t> q_lens) const {
        std::vector<int32_t> kv_lens(s_.sequences, s_.context);
        if (s_.idle > 0) {
            kv_lens.push_back(s_.idle);
            q_lens.push_back(0);
        }
        check(ggml_paged_plan_set_tables(&plan, static_cast<int32_t>(kv_lens.size()), block_tables.data(),
                                         table_blocks(), block_size, kv_lens.data(), q_lens.data()) == GGML_PAGED_OK);
    }

    void make_graphs() {
        ggml_context * ctx = ctx_.get();
        const int64_t streams = s_.shared > 0 ? 1 : s_.sequences;
        q_ = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, s_.dim, s_.heads, int64_t{s_.sequences} * s_.queries);
        mask_ = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, s_.slots() / streams, q_->ne[2] / streams);
        ggml_paged_attention_params params;
        ggml_paged_attention_defaults(&params, sizeof(params));
        if (int64_t length = 0; !on_cpu()) {
            check(ggml_paged_cuda_tables_length(plan_.get(), &length) == GGML_PAGED_OK);
            params.cuda_tables = tables_ = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, length);
        }
        const auto by_stream = [&](ggml_tensor * t) {
            return ggml_permute(ctx, ggml_reshape_4d(ctx, t, t->ne[0], t->ne[1], t->ne[2] / streams, streams), 0, 2, 1,
                                3);
        };
        add_layers(paged_, pool_slots(), [&](ggml_tensor * k, ggml_tensor * v) {
            ggml_tensor * result = ggml_paged_attention(ctx, q_, k, v, plan_.get(), &params);
            check(result != nullptr);
            return result;
        });
        add_layers(stock_, s_.slots(), [&](ggml_tensor * k, ggml_tensor * v) {
            ggml_tensor * result = ggml_flash_attn_ext(ctx, by_stream(q_), by_stream(k), by_stream(v), mask_,
                                                       1 / std::sqrt(static_cast<float>(s_.dim)), 0, 0);
            ggml_prec_set_acc(result, GGML_PREC_F32); // as llama.cpp does
            if (!ggml_backend_supports_op(backend_.get(), result)) {
                fail(GGML_PAGED_UNSUPPORTED, s_.device, " has no flash attention for this shape and type");
            }
            return result;
        });
        buffer_.reset(ggml_backend_alloc_ctx_tensors(ctx, backend_.get()));
        if (!buffer_) {
            throw std::bad_alloc();
        }
    }

    void add_layers(Side & side, int64_t slots,
                    const std::function<ggml_tensor *(ggml_tensor *, ggml_tensor *)> & attend) {
        side.graph = ggml_new_graph(ctx_.get());
        for (int32_t layer = 0; layer < s_.layers; ++layer) {
            ggml_tensor * k = ggml_new_tensor_3d(ctx_.get(), type_, s_.dim, s_.kv_heads, slots);
            ggml_tensor * v = ggml_dup_tensor(ctx_.get(), k);
            side.kv.insert(side.kv.end(), {k, v});
            side.result = attend(k, v);
            ggml_build_forward_expand(side.graph, side.result);
        }
    }

    std::vector<float> noise(int64_t count) {
        std::vector<float> values(count);
        std::generate(values.begin(), values.end(), [&] { return normal_(random_); });
        return values;
    }

    void fill_q_and_mask() {
        ggml_backend_tensor_set(q_, noise(ggml_nelements(q_)).data(), 0, ggml_nbytes(q_));
        std::vector<ggml_fp16_t> mask(ggml_nelements(mask_), ggml_fp32_to_fp16(-INFINITY));
        for (int32_t row = 0; row < mask_->ne[1]; ++row) {
            for (int32_t key = 0; key <= s_.context - s_.queries + row % s_.queries; ++key) {
                mask[row * mask_->ne[0] + stock_slot(row / s_.queries, key)] = 0;
            }
        }
        ggml_backend_tensor_set(mask_, mask.data(), 0, ggml_nbytes(mask_));
    }

    // Each block is a random stretch of one array of heads, which is much quicker than drawing every value.
    void fill_kv() {
        constexpr int64_t stretches = 1 << 12;
        const int64_t rows = stretches + int64_t{block_size} * s_.kv_heads;
        const size_t head_bytes = ggml_row_size(type_, s_.dim);
        std::vector<char> heads(rows * head_bytes);
        ggml_quantize_chunk(type_, noise(rows * s_.dim).data(), heads.data(), 0, rows, s_.dim, nullptr);
        for (size_t i = 0; i < paged_.kv.size(); ++i) {
            std::vector<const char *> in_order(places_.size());
            std::vector<const char *> shuffled(places_.size());
            for (size_t block = 0; block < places_.size(); ++block) {
                in_order[block] = shuffled[places_[block]] = &heads[random_() % stretches * head_bytes];
            }
            in_order.resize(s_.slots() / block_size);
            upload(in_order, stock_.kv[i]);
            upload(shuffled, paged_.kv[i]);
        }
    }

    static void upload(const std::vector<const char *> & blocks, ggml_tensor * tensor) {
        const size_t block_bytes = block_size * tensor->nb[2];
        std::vector<char> chunk;
        for (size_t i = 0; i < blocks.size(); ++i) {
            chunk.insert(chunk.end(), blocks[i], blocks[i] + block_bytes);
            if (chunk.size() >= size_t{8} << 20 || i + 1 == blocks.size()) {
                ggml_backend_tensor_set(tensor, chunk.data(), (i + 1) * block_bytes - chunk.size(), chunk.size());
                chunk.clear();
            }
        }
    }

    // For one layer.
    double seconds(const Side & side, const std::function<void()> & prepare) {
        if (machine_) {
            machine_->flush();
        }
        const auto start = std::chrono::steady_clock::now();
        prepare();
        for (int32_t i = 0; i < s_.repeats; ++i) {
            if (ggml_backend_graph_compute_async(backend_.get(), side.graph) != GGML_STATUS_SUCCESS) {
                fail(GGML_PAGED_INTERNAL, s_.device, " could not compute the graph");
            }
        }
        ggml_backend_synchronize(backend_.get());
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / s_.repeats / s_.layers;
    }

    Settings s_;
    ggml_type type_;
    ggml_backend_ptr backend_;
    std::vector<int32_t> places_; // in the pool, of each of stock's blocks
    std::vector<int32_t> shuffled_tables_;
    std::vector<int32_t> ordered_tables_;
    std::mt19937 random_{1}; // NOLINT(bugprone-random-generator-seed): the same data each time
    std::normal_distribution<float> normal_;
    std::unique_ptr<Machine> machine_; // for the CPU

    ggml_context_ptr ctx_{
        ggml_init({ggml_tensor_overhead() * 16 * (s_.layers + 1) + 2 * ggml_graph_overhead(), nullptr, true})};
    ggml_backend_buffer_ptr buffer_;
    PlanPointer plan_{nullptr, ggml_paged_plan_free};
    ggml_tensor * q_ = nullptr;
    ggml_tensor * mask_ = nullptr;
    ggml_tensor * tables_ = nullptr;
    Side paged_;
    Side stock_;
};

void run(const Settings & settings) {
    Benchmark benchmark(settings);
    benchmark.print_summary();
    for (std::string line; std::getline(std::cin, line);) {
        benchmark.print_round();
    }
}

} // namespace

int main(int argc, char ** argv) {
    if (guard([&] { run(Settings({argv + 1, argv + argc})); }) != GGML_PAGED_OK) {
        std::cerr << ggml_paged_last_error() << "\n";
        return 1;
    }
    return 0;
}
