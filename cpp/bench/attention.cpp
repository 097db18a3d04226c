// Times the paged op beside ggml_flash_attn_ext on one shape, and prints one line of JSON.
// `ggml-paged bench attention` runs it for each row of its table.
//
// The paged op reads blocks of 16 in shuffled order, and its time includes planning. Stock reads the same tokens from
// contiguous memory, a sequence after another, as in llama.cpp's split cache. The two take turns, and the processor's
// caches are flushed before each turn.
#include "ggml_paged/attention.h"
#include "cpp/common/ggml_types.h"
#include "cpp/common/threads.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

using namespace ggml_paged;

namespace {

constexpr int32_t block_size = 16;

struct Row {
    int32_t sequences;
    int32_t context;
    int32_t queries; // of each sequence
    int32_t heads;
    int32_t kv_heads;
    int32_t dim;
    ggml_type type;
};

void check(bool succeeded) {
    if (!succeeded) {
        throw std::runtime_error(ggml_paged_last_error());
    }
}

class Benchmark {
public:
    Benchmark(const Row & row, int32_t threads)
        : row_(row), blocks_each_(row.context / block_size), table_(static_cast<size_t>(row.sequences) * blocks_each_) {
        ggml_backend_cpu_set_n_threads(backend_.get(), threads);
        std::iota(table_.begin(), table_.end(), 0);
        std::shuffle(table_.begin(), table_.end(), random_);
        make_plan(threads);
        make_graphs();
        fill_inputs();
    }

    const char * kernel() const { return ggml_paged_plan_kernel(plan_.get()); }

    double time_paged() {
        const std::vector<int32_t> kv_lens(row_.sequences, row_.context);
        const std::vector<int32_t> q_lens(row_.sequences, row_.queries);
        return seconds([&] {
            check(ggml_paged_plan_set_tables(plan_.get(), row_.sequences, table_.data(), blocks_each_, block_size,
                                             kv_lens.data(), q_lens.data()) == GGML_PAGED_OK);
            ggml_backend_graph_compute(backend_.get(), paged_.graph);
        });
    }

    double time_stock() {
        return seconds([&] { ggml_backend_graph_compute(backend_.get(), stock_.graph); });
    }

    // The root mean square difference of the two results, over that of ours.
    double difference() const {
        const auto * ours = static_cast<const float *>(paged_.result->data);
        const auto * theirs = static_cast<const float *>(stock_.result->data);
        double squares = 0;
        double scale = 0;
        for (int64_t i = 0; i < ggml_nelements(paged_.result); ++i) {
            squares += std::pow(ours[i] - theirs[i], 2);
            scale += std::pow(ours[i], 2);
        }
        return std::sqrt(squares / scale);
    }

private:
    struct Side {
        ggml_tensor * k = nullptr;
        ggml_tensor * v = nullptr;
        ggml_tensor * result = nullptr;
        ggml_cgraph * graph = nullptr;
    };

    void make_plan(int32_t threads) {
        ggml_paged_plan_params params;
        ggml_paged_plan_defaults(&params, sizeof(params));
        params.queries = row_.sequences * row_.queries;
        params.slots = row_.sequences * row_.context;
        params.heads = row_.heads;
        params.kv_heads = row_.kv_heads;
        params.k_dim = params.v_dim = row_.dim;
        params.threads = threads;
        ggml_paged_plan * plan = nullptr;
        check(ggml_paged_plan_create(&params, &plan) == GGML_PAGED_OK);
        plan_.reset(plan);
    }

    void make_graphs() {
        ggml_context * ctx = ctx_.get();
        const int64_t slots = int64_t{row_.sequences} * row_.context;
        for (ggml_tensor ** rows : {&paged_.k, &paged_.v, &stock_.k, &stock_.v}) {
            *rows = ggml_new_tensor_3d(ctx, row_.type, row_.dim, row_.kv_heads, slots);
        }
        q_ = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, row_.dim, row_.heads, int64_t{row_.sequences} * row_.queries);
        mask_ = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, row_.context, row_.queries);

        paged_.result = ggml_paged_attention(ctx, q_, paged_.k, paged_.v, plan_.get(), nullptr);
        check(paged_.result != nullptr);

        const auto by_sequence = [&](ggml_tensor * t) {
            t = ggml_reshape_4d(ctx, t, t->ne[0], t->ne[1], t->ne[2] / row_.sequences, row_.sequences);
            return ggml_permute(ctx, t, 0, 2, 1, 3);
        };
        stock_.result = ggml_flash_attn_ext(ctx, by_sequence(q_), by_sequence(stock_.k), by_sequence(stock_.v), mask_,
                                            1 / std::sqrt(static_cast<float>(row_.dim)), 0, 0);
        ggml_prec_set_acc(stock_.result, GGML_PREC_F32); // as llama.cpp does

        for (Side * side : {&paged_, &stock_}) {
            side->graph = ggml_new_graph(ctx);
            ggml_build_forward_expand(side->graph, side->result);
        }
        buffer_.reset(ggml_backend_alloc_ctx_tensors(ctx, backend_.get()));
        if (!buffer_) {
            throw std::bad_alloc();
        }
    }

    void fill_inputs() {
        std::normal_distribution<float> normal;
        std::generate_n(static_cast<float *>(q_->data), ggml_nelements(q_), [&] { return normal(random_); });

        auto * mask = static_cast<ggml_fp16_t *>(mask_->data);
        for (int32_t query = 0; query < row_.queries; ++query) {
            for (int32_t key = 0; key < row_.context; ++key) {
                *mask++ = ggml_fp32_to_fp16(key <= row_.context - row_.queries + query ? 0 : -INFINITY);
            }
        }

        // Each block is a random stretch of one array, which is much quicker than drawing every value.
        const int64_t block_rows = int64_t{block_size} * row_.kv_heads;
        std::vector<float> noise(block_rows * row_.dim + (1 << 16));
        std::generate(noise.begin(), noise.end(), [&] { return normal(random_); });
        const size_t block_bytes = block_size * paged_.k->nb[2];
        for (const auto & [paged, stock] : {std::pair(paged_.k, stock_.k), {paged_.v, stock_.v}}) {
            for (size_t i = 0; i < table_.size(); ++i) {
                char * block = static_cast<char *>(stock->data) + i * block_bytes;
                ggml_quantize_chunk(row_.type, &noise[random_() % (1 << 16)], block, 0, block_rows, row_.dim, nullptr);
                ggml_backend_tensor_set(paged, block, table_[i] * block_bytes, block_bytes);
            }
        }
    }

    double seconds(const std::function<void()> & work) {
        flushed_ = std::accumulate(flush_.begin(), flush_.end(), uint64_t{0});
        const auto start = std::chrono::steady_clock::now();
        work();
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }

    Row row_;
    int32_t blocks_each_;
    std::vector<int32_t> table_;
    std::mt19937 random_{1}; // NOLINT(bugprone-random-generator-seed): the same data each time
    std::vector<uint64_t> flush_ = std::vector<uint64_t>((size_t{512} << 20) / sizeof(uint64_t), 1);
    volatile uint64_t flushed_ = 0;

    ggml_backend_ptr backend_{ggml_backend_cpu_init()};
    ggml_context_ptr ctx_{ggml_init({32 * ggml_tensor_overhead() + 2 * ggml_graph_overhead(), nullptr, true})};
    ggml_backend_buffer_ptr buffer_;
    std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)> plan_{nullptr, ggml_paged_plan_free};
    ggml_tensor * q_ = nullptr;
    ggml_tensor * mask_ = nullptr;
    Side paged_;
    Side stock_;
};

void run(const std::vector<std::string> & args) {
    if (args.size() != 9) {
        throw std::invalid_argument("expected SEQUENCES CONTEXT QUERIES HEADS KV_HEADS DIM TYPE THREADS ROUNDS");
    }
    const auto number = [&](size_t i) { return std::stoi(args[i]); };
    const Row row{
        number(0), number(1), number(2), number(3), number(4), number(5), type_named(args[6].c_str(), "TYPE")};
    Benchmark benchmark(row, resolve_threads(number(7)));

    benchmark.time_paged(); // each side's first run commits its memory
    benchmark.time_stock();
    std::cout << R"({"kernel": ")" << benchmark.kernel() << R"(", "kv_bytes": )"
              << 2 * ggml_row_size(row.type, row.dim) * row.kv_heads * row.context * row.sequences
              << R"(, "difference": )" << benchmark.difference() << R"(, "rounds": [)";
    for (int32_t round = 0; round < number(8); ++round) {
        std::cout << (round > 0 ? ", " : "") << R"({"paged": )" << benchmark.time_paged() << R"(, "stock": )"
                  << benchmark.time_stock() << "}";
    }
    std::cout << "]}\n";
}

} // namespace

int main(int argc, char ** argv) {
    if (guard([&] { run({argv + 1, argv + argc}); }) != GGML_PAGED_OK) {
        std::cerr << ggml_paged_last_error() << "\n";
        return 1;
    }
    return 0;
}
