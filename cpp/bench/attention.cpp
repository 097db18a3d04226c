// Times the paged op beside ggml_flash_attn_ext on one shape, and prints one line of JSON.
// `ggml-paged bench attention` and `make cuda-check` run it for each row of their tables.
//
// The paged op reads blocks of 16 in shuffled order, and its time includes planning. Stock reads the same tokens from
// contiguous memory: a sequence after another, as in llama.cpp's split cache, or if they share a prefix, one copy of it
// under a mask, as in the unified cache. The two take turns. The processor's caches are flushed before each turn. On a
// card a turn goes round several layers instead, which together must not fit its cache, and plans once as a model does.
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
#include <numeric>
#include <random>
#include <vector>

using namespace ggml_paged;

namespace {

constexpr int32_t block_size = 16;

// Each is an argument, as NAME=VALUE.
struct Settings {
    int32_t sequences = 1;
    int32_t context = 256;
    int32_t queries = 1; // of each sequence
    int32_t heads = 1;
    int32_t kv_heads = 1;
    int32_t dim = 64;
    int32_t shared = 0; // tokens with which every sequence starts
    int32_t threads = 0;
    int32_t rounds = 1;
    int32_t layers = 1;  // each with KV of its own
    int32_t repeats = 1; // of all the layers, in one turn
    std::string type = "f16";
    std::string device = "CPU"; // ggml's name

    explicit Settings(const std::vector<std::string> & arguments) {
        const std::map<std::string, int32_t *> numbers = {
            {"sequences", &sequences}, {"context", &context}, {"queries", &queries}, {"heads", &heads},
            {"kv_heads", &kv_heads},   {"dim", &dim},         {"shared", &shared},   {"threads", &threads},
            {"rounds", &rounds},       {"layers", &layers},   {"repeats", &repeats}};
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

class Benchmark {
public:
    explicit Benchmark(const Settings & settings)
        : s_(settings), type_(type_named(s_.type.c_str(), "type")),
          backend_(ggml_backend_init_by_name(s_.device.c_str(), nullptr)), places_(s_.slots() / block_size) {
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

    const char * kernel() const { return ggml_paged_plan_kernel(plan_.get()); }
    size_t kv_bytes() const { return 2 * ggml_nbytes(paged_.kv[0]); }

    double time_paged() {
        return seconds(paged_, [&] {
            set_batch();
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

private:
    struct Side {
        std::vector<ggml_tensor *> kv; // K and V of each layer in turn
        ggml_tensor * result = nullptr;
        ggml_cgraph * graph = nullptr;
    };

    bool on_cpu() const { return ggml_backend_is_cpu(backend_.get()); }

    // Where a token lies in stock's KV.
    int64_t stock_slot(int32_t sequence, int32_t key) const {
        return key + (key < s_.shared ? 0 : int64_t{sequence} * (s_.context - s_.shared));
    }

    void make_plan() {
        ggml_paged_plan_params params;
        ggml_paged_plan_defaults(&params, sizeof(params));
        params.queries = s_.sequences * s_.queries;
        params.slots = static_cast<int32_t>(s_.slots());
        params.heads = s_.heads;
        params.kv_heads = s_.kv_heads;
        params.k_dim = params.v_dim = s_.dim;
        params.threads = s_.threads;
        if (on_cpu()) {
            ggml_backend_cpu_set_n_threads(backend_.get(), s_.threads);
            flush_.resize((size_t{512} << 20) / sizeof(uint64_t), 1);
        } else {
            check(ggml_paged_cuda_device_of(ggml_backend_get_device(backend_.get()), &params.cuda_device) ==
                  GGML_PAGED_OK);
        }
        ggml_paged_plan * plan = nullptr;
        check(ggml_paged_plan_create(&params, &plan) == GGML_PAGED_OK);
        plan_.reset(plan);
        for (int32_t sequence = 0; sequence < s_.sequences; ++sequence) {
            for (int32_t key = 0; key < s_.context; key += block_size) {
                block_tables_.push_back(places_[stock_slot(sequence, key) / block_size]);
            }
        }
        set_batch();
    }

    void set_batch() {
        const std::vector<int32_t> kv_lens(s_.sequences, s_.context);
        const std::vector<int32_t> q_lens(s_.sequences, s_.queries);
        check(ggml_paged_plan_set_tables(plan_.get(), s_.sequences, block_tables_.data(), s_.context / block_size,
                                         block_size, kv_lens.data(), q_lens.data()) == GGML_PAGED_OK);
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
        add_layers(paged_, [&](ggml_tensor * k, ggml_tensor * v) {
            ggml_tensor * result = ggml_paged_attention(ctx, q_, k, v, plan_.get(), &params);
            check(result != nullptr);
            return result;
        });
        add_layers(stock_, [&](ggml_tensor * k, ggml_tensor * v) {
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

    void add_layers(Side & side, const std::function<ggml_tensor *(ggml_tensor *, ggml_tensor *)> & attend) {
        side.graph = ggml_new_graph(ctx_.get());
        for (int32_t layer = 0; layer < s_.layers; ++layer) {
            ggml_tensor * k = ggml_new_tensor_3d(ctx_.get(), type_, s_.dim, s_.kv_heads, s_.slots());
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
        flushed_ = std::accumulate(flush_.begin(), flush_.end(), uint64_t{0});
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
    std::vector<int32_t> block_tables_;
    std::mt19937 random_{1}; // NOLINT(bugprone-random-generator-seed): the same data each time
    std::normal_distribution<float> normal_;
    std::vector<uint64_t> flush_;
    volatile uint64_t flushed_ = 0;

    ggml_context_ptr ctx_{
        ggml_init({ggml_tensor_overhead() * 16 * (s_.layers + 1) + 2 * ggml_graph_overhead(), nullptr, true})};
    ggml_backend_buffer_ptr buffer_;
    std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)> plan_{nullptr, ggml_paged_plan_free};
    ggml_tensor * q_ = nullptr;
    ggml_tensor * mask_ = nullptr;
    ggml_tensor * tables_ = nullptr;
    Side paged_;
    Side stock_;
};

void run(const Settings & settings) {
    Benchmark benchmark(settings);
    // A side's first turn commits its memory, and ggml-cuda captures its graph in the second.
    for (int i = 0; i < 2; ++i) {
        benchmark.time_paged();
        benchmark.time_stock();
    }
    std::cout << R"({"kernel": ")" << benchmark.kernel() << R"(", "kv_bytes": )" << benchmark.kv_bytes()
              << R"(, "difference": )" << std::fmin(benchmark.difference(), 1e9) << R"(, "rounds": [)";
    for (int32_t round = 0; round < settings.rounds; ++round) {
        std::cout << (round > 0 ? ", " : "") << R"({"paged": )" << benchmark.time_paged() << R"(, "stock": )"
                  << benchmark.time_stock() << "}";
    }
    std::cout << "]}\n";
}

} // namespace

int main(int argc, char ** argv) {
    if (guard([&] { run(Settings({argv + 1, argv + argc})); }) != GGML_PAGED_OK) {
        std::cerr << ggml_paged_last_error() << "\n";
        return 1;
    }
    return 0;
}
