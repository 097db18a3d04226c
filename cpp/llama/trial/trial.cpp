#include "cpp/llama/trial/trial.h"

#include "cpp/attention/gpu/device.h"
#include "cpp/common/error.h"
#include "cpp/llama/graph/slopes_input.h"
#include "cpp/llama/trial/trial_batch.h"
#include "cpp/matmul/trial.h"
#include "cpp/versions/library.h"
#include "ggml_paged/cuda.h"

#include <ggml-alloc.h>
#include <ggml-cpp.h>

#include <iomanip>
#include <numeric>
#include <random>

namespace ggml_paged {
namespace {

// A batch grows fourfold, to at most 4,096 keys a sequence, while a layer takes under this long and its KV is small.
constexpr int32_t largest_batch_size = 16;
constexpr double seconds_to_grow = 0.001;
constexpr size_t bytes_to_grow = 64 << 20;

// ggml-cuda captures a graph once it has seen it twice, so the timed runs are replays.
constexpr int warm_up_runs = 2;
constexpr int timed_runs = 3;

// Rounding moves a query's result by about 0.01 of its size, and one wrong block of 16 by 0.3.
constexpr double max_difference = 0.08;

// The KV repeats after this many cells. The number is prime, so that no two blocks are alike.
constexpr int64_t distinct_cells = 251;

// Holds one batch, and a graph of a few layers for each side. Both sides read the same K and V.
class Contest {
public:
    struct Result {
        double our_seconds = INFINITY;
        double stock_seconds = INFINITY;
        double difference = 0; // The query whose results differ most has this relative difference.
        bool may_grow = false;
    };

    Contest(ggml_backend_dev_t gpu, const TrialShape & shape, BatchKind kind, int32_t size)
        : shape_(shape), batch_(kind, size, shape.plan), layers_(size > 1 ? 4 : 1),
          backend_(ggml_backend_dev_init(gpu, nullptr)),
          context_(ggml_init({graph_nodes * ggml_tensor_overhead() + 2 * ggml_graph_overhead_custom(graph_nodes, false),
                              nullptr, true})) {
        if (!backend_) {
            fail(GGML_PAGED_OUT_OF_MEMORY, "ggml could not open another stream");
        }
        const ggml_paged_plan_params & p = batch_.params();
        q_ = ggml_new_tensor_3d(ctx(), GGML_TYPE_F32, p.k_dim, p.heads, p.queries);
        k_ = ggml_new_tensor_3d(ctx(), shape.k_type, p.k_dim, p.kv_heads, p.slots);
        v_ = ggml_new_tensor_3d(ctx(), shape.v_type, p.v_dim, p.kv_heads, p.slots);
        sinks_ = shape.has_sinks ? ggml_new_tensor_1d(ctx(), GGML_TYPE_F32, p.heads) : nullptr;
        build_ours();
        build_stock();
    }

    bool has_rival() const { return stock_ != nullptr; }

    Result run() {
        const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(ctx(), backend_.get()));
        if (!memory) {
            fail(GGML_PAGED_OUT_OF_MEMORY, "the GPU has no room for the trial");
        }
        fill_inputs();

        // The graph is captured with an empty batch, as one capture must serve batch after batch.
        require_ok(ggml_paged_cuda_write_tables(plan_.get(), tables_));
        for (int i = 0; i < warm_up_runs; ++i) {
            time(ours_);
            time(stock_);
        }
        batch_.set_in(plan_.get());
        require_ok(ggml_paged_cuda_write_tables(plan_.get(), tables_));

        Result result;
        for (int i = 0; i < timed_runs; ++i) {
            result.our_seconds = std::min(result.our_seconds, time(ours_));
            result.stock_seconds = std::min(result.stock_seconds, time(stock_));
        }
        result.may_grow = (result.our_seconds + result.stock_seconds) / 2 < seconds_to_grow &&
                          ggml_nbytes(k_) + ggml_nbytes(v_) <= bytes_to_grow;
        const std::vector<float> ours = output_of(ours_);
        const std::vector<float> stock = output_of(stock_);
        const size_t row = ours.size() / batch_.params().queries;
        for (size_t first = 0; first < ours.size(); first += row) {
            result.difference = std::max(result.difference, relative_difference(&ours[first], &stock[first], row));
        }
        return result;
    }

private:
    static constexpr size_t graph_nodes = 128;

    ggml_context * ctx() const { return context_.get(); }

    template <typename Layer>
    ggml_cgraph * graph_of(const Layer & layer) {
        ggml_cgraph * graph = ggml_new_graph_custom(ctx(), graph_nodes, false);
        for (int i = 0; i < layers_; ++i) {
            ggml_build_forward_expand(graph, ggml_set_name(layer(), "paged_trial"));
        }
        return graph;
    }

    void build_ours() {
        ggml_paged_plan * plan = nullptr;
        require_ok(ggml_paged_plan_create(&batch_.params(), &plan));
        plan_.reset(plan);
        int64_t length = 0;
        batch_.set_in(plan);
        require_ok(ggml_paged_cuda_tables_length(plan, &length));
        require_ok(ggml_paged_plan_set_runs(plan, 0, nullptr, nullptr, 0, nullptr, nullptr));
        int64_t empty_length = 0;
        require_ok(ggml_paged_cuda_tables_length(plan, &empty_length));
        tables_ = ggml_new_tensor_1d(ctx(), GGML_TYPE_I32, std::max(length, empty_length));

        ggml_paged_attention_params params;
        ggml_paged_attention_defaults(&params, sizeof(params));
        params.scale = shape_.scale;
        params.softcap = shape_.softcap;
        params.sinks = sinks_;
        params.cuda_tables = tables_;
        if (shape_.max_alibi_bias > 0) {
            params.alibi_slopes = slopes_.emplace(ctx(), shape_.plan.heads, shape_.max_alibi_bias).tensor();
        }
        ours_ = graph_of([&] {
            ggml_tensor * output = ggml_paged_attention(ctx(), q_, k_, v_, plan, &params);
            if (output == nullptr) {
                fail(GGML_PAGED_UNSUPPORTED, ggml_paged_last_error());
            }
            require_hooks(backend_.get(), *output);
            return output;
        });
    }

    // The rival is what the layer would run otherwise: flash attention over each sequence's list of cells where the
    // back end has that, and else over the whole pool.
    void build_stock() {
        cells_ = batch_.cell_lists();
        const int32_t sequences = batch_.sequences();
        lists_ = ggml_new_tensor_2d(ctx(), GGML_TYPE_I32, static_cast<int64_t>(cells_.size()) / sequences, sequences);
        mask_ = ggml_new_tensor_4d(ctx(), GGML_TYPE_F16, lists_->ne[0], q_->ne[2] / sequences, 1, sequences);
        if (const ggml_tensor * node = stock_layer();
            node == nullptr || !ggml_backend_supports_op(backend_.get(), node)) {
            lists_ = nullptr;
            cells_.resize(k_->ne[2]);
            std::iota(cells_.begin(), cells_.end(), 0);
            mask_ = ggml_new_tensor_2d(ctx(), GGML_TYPE_F16, k_->ne[2], q_->ne[2]);
        }
        if (ggml_backend_supports_op(backend_.get(), stock_layer())) {
            stock_ = graph_of([&] { return stock_layer(); });
        }
    }

    // Returns null if there are lists of cells, and this version of ggml takes none.
    ggml_tensor * stock_layer() const {
        const auto by_head = [&](ggml_tensor * tensor) { return ggml_permute(ctx(), tensor, 0, 2, 1, 3); };
        ggml_tensor * q = ggml_reshape_4d(ctx(), q_, q_->ne[0], q_->ne[1], mask_->ne[1], mask_->ne[3]);
        ggml_tensor * node =
            lists_ == nullptr ? ggml_flash_attn_ext(ctx(), by_head(q), by_head(k_), by_head(v_), mask_, shape_.scale,
                                                    shape_.max_alibi_bias, shape_.softcap)
                              : by_version::flash_attention_over_lists(by_version::best, ctx(), by_head(q), by_head(k_),
                                                                       by_head(v_), mask_, lists_, shape_.scale,
                                                                       shape_.max_alibi_bias, shape_.softcap);
        if (node != nullptr) {
            ggml_flash_attn_ext_add_sinks(node, sinks_);
            by_version::sum_in_f32(node, by_version::best);
        }
        return node;
    }

    // Fills the tensor with noise of up to `amplitude`, which repeats along its third dimension.
    void fill(ggml_tensor * tensor, float amplitude) {
        const int64_t rows = tensor->ne[1] * std::min(tensor->ne[2], distinct_cells);
        std::vector<float> values(rows * tensor->ne[0]);
        std::uniform_real_distribution<float> noise(-amplitude, amplitude);
        std::generate(values.begin(), values.end(), [&] { return noise(random_); });
        std::vector<char> bytes(rows * tensor->nb[1]);
        ggml_quantize_chunk(tensor->type, values.data(), bytes.data(), 0, rows, tensor->ne[0], nullptr);
        for (size_t offset = 0; offset < ggml_nbytes(tensor); offset += bytes.size()) {
            ggml_backend_tensor_set(tensor, bytes.data(), offset, std::min(bytes.size(), ggml_nbytes(tensor) - offset));
        }
    }

    // The scores have a standard deviation of 2, so that each result depends on which keys were read.
    void fill_inputs() {
        fill(q_, 6 / (shape_.scale * std::sqrt(static_cast<float>(q_->ne[0]))));
        fill(k_, 1);
        fill(v_, 1);
        if (sinks_ != nullptr) {
            fill(sinks_, 8);
        }
        if (slopes_) {
            slopes_->set_input(nullptr);
        }
        if (lists_ != nullptr) {
            ggml_backend_tensor_set(lists_, cells_.data(), 0, ggml_nbytes(lists_));
        }
        const std::vector<ggml_fp16_t> mask =
            batch_.mask(cells_, static_cast<int32_t>(mask_->ne[3]), slopes_.has_value());
        ggml_backend_tensor_set(mask_, mask.data(), 0, ggml_nbytes(mask_));
    }

    // Returns the time of one layer.
    double time(ggml_cgraph * graph) const {
        const double start = gpu::runtime().seconds();
        if (ggml_backend_graph_compute(backend_.get(), graph) != GGML_STATUS_SUCCESS) {
            fail(GGML_PAGED_INTERNAL, "ggml could not compute a graph");
        }
        return (gpu::runtime().seconds() - start) / layers_;
    }

    static std::vector<float> output_of(ggml_cgraph * graph) {
        const ggml_tensor * output = ggml_graph_node(graph, -1);
        std::vector<float> values(ggml_nelements(output));
        ggml_backend_tensor_get(output, values.data(), 0, ggml_nbytes(output));
        return values;
    }

    const TrialShape & shape_;
    TrialBatch batch_;
    int layers_;
    std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)> plan_{nullptr, ggml_paged_plan_free};
    ggml_backend_ptr backend_; // This stream is the trial's own, so that the model's keeps none of these graphs.
    ggml_context_ptr context_;
    ggml_tensor *q_, *k_, *v_, *sinks_;
    ggml_tensor *tables_ = nullptr, *lists_ = nullptr, *mask_ = nullptr;
    std::optional<SlopesInput> slopes_;
    std::vector<int32_t> cells_;
    ggml_cgraph *ours_ = nullptr, *stock_ = nullptr;
    std::minstd_rand random_{1}; // NOLINT(bugprone-random-generator-seed): the same inputs each time
};

} // namespace

void require_hooks(ggml_backend_t backend, const ggml_tensor & output) {
    if (!ggml_backend_supports_op(backend, output.view_src != nullptr ? output.view_src : &output)) {
        fail(GGML_PAGED_UNSUPPORTED, "this ggml-cuda was built without our hooks");
    }
}

Verdict run_trial(ggml_backend_dev_t gpu, const TrialShape & shape) {
    Verdict verdict;
    std::ostringstream summary;
    summary.imbue(std::locale::classic());
    summary << std::fixed << std::setprecision(2) << "its speed over ggml's flash attention is";
    for (size_t kind = 0; kind < verdict.wins.size(); ++kind) {
        Contest::Result result;
        for (int32_t size = 1; size == 1 || (result.may_grow && size <= largest_batch_size); size *= 4) {
            Contest contest(gpu, shape, static_cast<BatchKind>(kind), size);
            if (!contest.has_rival()) {
                return Verdict::unopposed("ggml has no flash attention for these heads on this GPU");
            }
            result = contest.run();
            if (result.difference > max_difference) {
                return {{},
                        std::string("its results differ from ggml's for ") + batch_kind_names[kind] +
                            ". This is a bug: please report it"};
            }
        }
        verdict.wins[kind] = result.our_seconds < result.stock_seconds;
        summary << (kind > 0 ? ", " : " ") << result.stock_seconds / result.our_seconds << " for "
                << batch_kind_names[kind];
    }
    verdict.summary = summary.str();
    return verdict;
}

} // namespace ggml_paged
