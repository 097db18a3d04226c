// Times the paged op on one shape beside stock ggml's two kinds of attention: ggml_flash_attn_ext, and the unfused
// matmuls and softmax of `-fa off`. It prints a line of JSON when it is ready, and then times a round for each line of
// its input, so that the caller can interleave several of these processes. `ggml-paged bench attention` and `make
// cuda-check` run it once for each row of their tables.
//
// The paged op reads blocks of 16 in shuffled order, and its time includes planning. Stock attention reads the same
// tokens from contiguous memory. Its sequences lie one after another, as in llama.cpp's split KV cache. If they share a
// prefix, there is one copy of the prefix and a mask, as in the unified KV cache.
//
// A round times each side once. The CPU's caches are flushed before each timing. On a GPU a timing covers several
// layers instead, which together must not fit in the GPU's cache, and it plans once, as a model does.
#include "cpp/bench/attention_batch.h"
#include "cpp/bench/attention_inputs.h"
#include "cpp/bench/machine.h"
#include "cpp/bench/program.h"
#include "cpp/common/ggml_types.h"
#include "cpp/common/stopwatch.h"
#include "cpp/matmul/trial.h"
#include "ggml_paged/cuda.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <cmath>
#include <functional>
#include <memory>

using namespace ggml_paged;

namespace {

using Order = AttentionBatch::Order;

class Benchmark {
public:
    explicit Benchmark(const Settings & settings)
        : s_(settings), type_(type_named(s_.type.c_str(), "type")),
          backend_(ggml_backend_init_by_name(s_.device.c_str(), nullptr)), batch_(s_) {
        if (!backend_) {
            fail(GGML_PAGED_UNSUPPORTED, "ggml has no device ", s_.device);
        }
        make_plan();
        make_graphs();
        AttentionInputs inputs(s_, batch_);
        inputs.fill_q(q_);
        inputs.fill_mask(mask_);
        inputs.fill_kv(paged_.kv, stock_.kv, unfused_.kv, mask_->ne[0]);
    }

    void print_summary() {
        // Warm up: a side's first run commits its memory, and ggml-cuda captures its graph in the second run.
        for (int i = 0; i < (on_cpu() ? 1 : 2); ++i) {
            time_paged(Order::shuffled);
            time_stock(stock_);
            if (has_unfused()) {
                time_stock(unfused_);
            }
        }
        std::cout << R"({"kernel": ")" << ggml_paged_plan_kernel(plan_.get()) << R"(", "threads": )" << s_.threads
                  << R"(, "kv_bytes": )" << 2 * ggml_nbytes(stock_.kv[0]) << R"(, "difference": )"
                  << difference(stock_);
        if (has_unfused()) {
            std::cout << R"(, "unfused_difference": )" << difference(unfused_);
        }
        if (on_cpu()) {
            const std::vector<float> expected = batch_.last_results(static_cast<const float *>(q_->data),
                                                                    paged_.kv.end()[-2]->data, paged_.kv.back()->data);
            std::cout << R"(, "error": )" << error(paged_, expected) << R"(, "stock_error": )"
                      << error(stock_, expected);
        }
        std::cout << "}\n" << std::flush;
    }

    // Times are in seconds. For `in_order`, the op reads the same memory through an unshuffled block table.
    void print_round() {
        std::cout << R"({"stock": )" << time_stock(stock_) << R"(, "paged": )" << time_paged(Order::shuffled);
        if (has_unfused()) {
            std::cout << R"(, "unfused": )" << time_stock(unfused_);
        }
        if (machine_) {
            std::cout << R"(, "in_order": )" << time_paged(Order::in_order) << R"(, "flops_per_second": )"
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
        std::vector<ggml_tensor *> kv; // [layer][K, V]
        ggml_tensor * result = nullptr;
        ggml_cgraph * graph = nullptr;
    };

    bool on_cpu() const { return ggml_backend_is_cpu(backend_.get()); }

    // llama.cpp refuses a quantised V without flash attention.
    bool has_unfused() const { return on_cpu() && !ggml_is_quantized(type_); }

    double time_paged(Order order) {
        return seconds(paged_, [&] {
            batch_.set(*plan_, order);
            if (tables_ != nullptr) {
                require_ok(ggml_paged_cuda_write_tables(plan_.get(), tables_));
            }
        });
    }

    double time_stock(const Side & side) {
        return seconds(side, [] {});
    }

    double difference(const Side & side) const {
        std::vector<float> ours(ggml_nelements(q_));
        std::vector<float> theirs(ours.size());
        ggml_backend_tensor_get(paged_.result, ours.data(), 0, ggml_nbytes(q_));
        ggml_backend_tensor_get(side.result, theirs.data(), 0, ggml_nbytes(q_));
        return relative_difference(theirs.data(), ours.data(), ours.size());
    }

    // Returns the side's largest error in the last queries, relative to the largest expected value.
    static double error(const Side & side, const std::vector<float> & last_results) {
        const float * actual =
            static_cast<const float *>(side.result->data) + ggml_nelements(side.result) - last_results.size();
        float error = 0;
        float scale = 0;
        for (const float expected : last_results) {
            error = std::max(error, std::abs(*actual++ - expected));
            scale = std::max(scale, std::abs(expected));
        }
        return std::fmin(error / scale, 1e9); // JSON has no NaN.
    }

    void make_plan() {
        ggml_paged_plan_params params = s_.plan_params();
        if (on_cpu()) {
            ggml_backend_cpu_set_n_threads(backend_.get(), s_.threads);
            machine_ = std::make_unique<Machine>(backend_.get(), s_.threads);
        } else {
            require_ok(ggml_paged_cuda_device_of(ggml_backend_get_device(backend_.get()), &params.cuda_device));
        }
        plan_ = create_plan(params);
        batch_.set(*plan_, Order::shuffled);
    }

    void make_graphs() {
        ggml_context * ctx = ctx_.get();
        const int64_t streams = s_.shared > 0 ? 1 : s_.sequences;
        q_ = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, s_.dim, s_.heads, int64_t{s_.sequences} * s_.queries);
        mask_ = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, s_.cells() / streams, q_->ne[2] / streams);
        ggml_paged_attention_params params;
        ggml_paged_attention_defaults(&params, sizeof(params));
        if (int64_t length = 0; !on_cpu()) {
            require_ok(ggml_paged_cuda_tables_length(plan_.get(), &length));
            params.cuda_tables = tables_ = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, length);
        }
        const auto by_stream = [&](ggml_tensor * t) {
            return ggml_permute(ctx, ggml_reshape_4d(ctx, t, t->ne[0], t->ne[1], t->ne[2] / streams, streams), 0, 2, 1,
                                3);
        };
        add_layers(paged_, s_.pool_cells(), [&](ggml_tensor * k, ggml_tensor * v) {
            ggml_tensor * result = ggml_paged_attention(ctx, q_, k, v, plan_.get(), &params);
            require_ok(result != nullptr ? GGML_PAGED_OK : GGML_PAGED_INVALID_ARGUMENT);
            return result;
        });
        add_layers(stock_, s_.cells(), [&](ggml_tensor * k, ggml_tensor * v) {
            ggml_tensor * result = ggml_flash_attn_ext(ctx, by_stream(q_), by_stream(k), by_stream(v), mask_,
                                                       1 / std::sqrt(static_cast<float>(s_.dim)), 0, 0);
            ggml_prec_set_acc(result, GGML_PREC_F32); // as llama.cpp does
            if (!ggml_backend_supports_op(backend_.get(), result)) {
                fail(GGML_PAGED_UNSUPPORTED, s_.device, " has no flash attention for this shape and type");
            }
            return result;
        });
        if (has_unfused()) {
            add_layers(unfused_, s_.cells(), [&](ggml_tensor * k, ggml_tensor * v) {
                return unfused_attention(by_stream(q_), by_stream(k), v);
            });
        }
        buffer_.reset(ggml_backend_alloc_ctx_tensors(ctx, backend_.get()));
        if (!buffer_) {
            throw std::bad_alloc();
        }
    }

    // Builds attention as llama.cpp does with `-fa off`: each stream's V is stored transposed, and the softmax works in
    // place.
    ggml_tensor * unfused_attention(ggml_tensor * q, ggml_tensor * k, ggml_tensor * v) {
        ggml_context * ctx = ctx_.get();
        ggml_tensor * scores = ggml_mul_mat(ctx, k, q);
        ggml_prec_set_acc(scores, GGML_PREC_F32);
        scores = ggml_soft_max_ext_inplace(ctx, scores, mask_, 1 / std::sqrt(static_cast<float>(s_.dim)), 0);
        ggml_tensor * transposed = ggml_reshape_4d(ctx, v, k->ne[1], s_.dim, s_.kv_heads, k->ne[3]);
        return ggml_cont(ctx, ggml_permute(ctx, ggml_mul_mat(ctx, transposed, scores), 0, 2, 1, 3));
    }

    void add_layers(Side & side, int64_t cells,
                    const std::function<ggml_tensor *(ggml_tensor *, ggml_tensor *)> & attend) {
        side.graph = ggml_new_graph(ctx_.get());
        for (int32_t layer = 0; layer < s_.layers; ++layer) {
            ggml_tensor * k = ggml_new_tensor_3d(ctx_.get(), type_, s_.dim, s_.kv_heads, cells);
            ggml_tensor * v = ggml_dup_tensor(ctx_.get(), k);
            side.kv.insert(side.kv.end(), {k, v});
            side.result = attend(k, v);
            ggml_build_forward_expand(side.graph, side.result);
        }
    }

    // Returns the time that one layer takes.
    double seconds(const Side & side, const std::function<void()> & prepare) {
        if (machine_) {
            machine_->flush();
        }
        const double start = now_in_seconds();
        prepare();
        for (int32_t i = 0; i < s_.repeats; ++i) {
            if (ggml_backend_graph_compute_async(backend_.get(), side.graph) != GGML_STATUS_SUCCESS) {
                fail(GGML_PAGED_INTERNAL, s_.device, " could not compute the graph");
            }
        }
        ggml_backend_synchronize(backend_.get());
        return (now_in_seconds() - start) / s_.repeats / s_.layers;
    }

    Settings s_;
    ggml_type type_;
    ggml_backend_ptr backend_;
    AttentionBatch batch_;
    std::unique_ptr<Machine> machine_; // null on a GPU

    ggml_context_ptr ctx_{
        ggml_init({ggml_tensor_overhead() * 32 * (s_.layers + 1) + 3 * ggml_graph_overhead(), nullptr, true})};
    ggml_backend_buffer_ptr buffer_;
    PlanPointer plan_{nullptr, ggml_paged_plan_free};
    ggml_tensor * q_ = nullptr;
    ggml_tensor * mask_ = nullptr;
    ggml_tensor * tables_ = nullptr;
    Side paged_;
    Side stock_;
    Side unfused_;
};

void run(const std::vector<std::string> & arguments) {
    Benchmark benchmark{Settings(arguments)};
    benchmark.print_summary();
    for (std::string line; std::getline(std::cin, line);) {
        benchmark.print_round();
    }
}

} // namespace

int main(int argc, char ** argv) {
    return run_program(run, argc, argv);
}
