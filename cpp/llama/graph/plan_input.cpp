#include "cpp/llama/graph/plan_input.h"

#include "cpp/common/error.h"
#include "cpp/common/stopwatch.h"
#include "cpp/common/threads.h"
#include "cpp/llama/graph/image_order.h"
#include "cpp/llama/paged_context.h"
#include "ggml_paged/cuda.h"

#include <llama-batch.h>
#include <llama-cparams.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

namespace ggml_paged {
namespace {

// Returns a length for the tensor of a GPU's tables. All of it is uploaded for each batch, so it starts small. A longer
// tensor needs a new graph, so it grows in large steps.
int64_t padded_length(int64_t length) {
    int64_t padded = 4096;
    while (padded < length) {
        padded *= 4;
    }
    return padded;
}

// Returns the length for which llama.cpp should reserve memory, so that the tables can grow without a reallocation. It
// allows 16 words for a query and two for a page of 16 keys, and doubles that because shared pages may be listed again.
int64_t reserved_length(const ggml_paged_plan_params & params, int64_t empty_length) {
    return padded_length(2 * empty_length + int64_t{32} * params.queries + params.slots / 4);
}

} // namespace

int32_t threads_for(const llama_cparams & cparams, const llama_ubatch & ubatch) {
    const int32_t threads = ubatch.n_tokens > 1 ? cparams.n_threads_batch : cparams.n_threads;
    return threads > 0 ? std::min(threads, max_threads) : GGML_DEFAULT_N_THREADS;
}

PlanInput::PlanInput(const llm_graph_context & graph, PagedContext & paged, const CellTables & tables,
                     const ggml_paged_plan_params & params, int32_t output_slices)
    : tables_(tables), params_(params), output_slices_(output_slices) {
    ggml_paged_plan * plan = nullptr;
    require_ok(ggml_paged_plan_create(&params, &plan));
    plan_.reset(plan);
    if (params.cuda_device < 0) {
        return;
    }
    int64_t length = 0;
    if (paged.only_reserves(graph)) {
        length = std::max(paged.gpu_tables_length(), reserved_length(params, needed_length()));
    } else {
        plan_batch(graph.ubatch);
        planned_ahead_ = true;
        length = paged.gpu_tables_length() = std::max(paged.gpu_tables_length(), padded_length(needed_length()));
    }
    cuda_tables_ = ggml_new_tensor_1d(graph.ctx0, GGML_TYPE_I32, length);
    ggml_set_input(ggml_set_name(cuda_tables_, "paged_tables"));
}

bool PlanInput::matches(const CellTables & tables, const ggml_paged_plan_params & other, int32_t output_slices) const {
    const auto shape = [](const ggml_paged_plan_params & p) {
        return std::tie(p.heads, p.kv_heads, p.k_dim, p.v_dim, p.cuda_device, p.kernel);
    };
    return &tables == &tables_ && shape(params_) == shape(other) && output_slices == output_slices_;
}

bool PlanInput::can_reuse(const llm_graph_params & graph) {
    if (cuda_tables_ == nullptr) {
        return params_.threads == threads_for(graph.cparams, graph.ubatch);
    }
    if (!choose_queries(graph.ubatch)) {
        return false;
    }
    plan_batch(graph.ubatch);
    planned_ahead_ = true;
    return needed_length() <= cuda_tables_->ne[0];
}

void PlanInput::set_input(const llama_ubatch * ubatch) {
    if (!std::exchange(planned_ahead_, false)) {
        plan_batch(*ubatch);
    }
    // The tensor has no buffer if every layer on the GPU fell back to stock attention.
    if (cuda_tables_ != nullptr && cuda_tables_->buffer != nullptr) {
        require_ok(ggml_paged_cuda_write_tables(plan(), cuda_tables_));
    }
}

// Returns false if the micro-batch's queries do not fit this input's shape.
bool PlanInput::choose_queries(const llama_ubatch & ubatch) {
    const uint32_t slices = std::max(output_slices_, 1);
    const uint32_t slice_tokens = ubatch.n_tokens / slices;
    query_tokens_.clear();
    for (uint32_t slice = 0; slice < slices; ++slice) {
        for (uint32_t token = slice * slice_tokens; token < (slice + 1) * slice_tokens; ++token) {
            if (output_slices_ == 0 || ubatch.output[token] != 0) {
                query_tokens_.push_back(token);
            }
        }
        const size_t end = size_t{slice + 1} * params_.queries / slices;
        if (query_tokens_.size() > end || (output_slices_ == 0 && query_tokens_.size() < end)) {
            return false;
        }
        query_tokens_.resize(end, slice * slice_tokens); // The model discards the results of the padding.
    }
    return true;
}

// A token that belongs to several sequences attends to the keys of the first of them, as under stock's mask.
void PlanInput::plan_batch(const llama_ubatch & ubatch) {
    const Stopwatch stopwatch(tables_.planning_seconds);
    if (!choose_queries(ubatch)) {
        fail(GGML_PAGED_INTERNAL, "the graph was built for a batch of another shape");
    }
    query_sequences_.clear();
    query_positions_.clear();
    for (const uint32_t token : query_tokens_) {
        query_sequences_.push_back(ubatch.seq_idx[ubatch.seq_id[token][0]]);
        query_positions_.push_back(ubatch.pos[token]);
    }
    run_counts_.clear();
    runs_.clear();
    for (uint32_t i = 0; i < ubatch.n_seqs_unq; ++i) {
        const size_t earlier = runs_.size();
        tables_.runs(ubatch.seq_id_unq[i], runs_);
        if (ubatch.is_pos_2d() && ImageOrder::is_needed(runs_.data() + earlier, runs_.data() + runs_.size())) {
            rank_images(ubatch, static_cast<int32_t>(i), earlier);
        }
        run_counts_.push_back(static_cast<int32_t>(runs_.size() - earlier));
    }
    require_ok(ggml_paged_plan_set_runs(plan(), static_cast<int32_t>(run_counts_.size()), run_counts_.data(),
                                        runs_.data(), params_.queries, query_sequences_.data(),
                                        query_positions_.data()));
}

// Replaces positions with ImageOrder's ranks, in the queries and runs of the batch's sequence number `index`. That
// sequence's runs must be the last in `runs_`, from `first_run` on.
void PlanInput::rank_images(const llama_ubatch & ubatch, int32_t index, size_t first_run) {
    const ImageOrder order(tables_.cells(), ubatch.seq_id_unq[index]);
    runs_.resize(first_run);
    order.add_runs(runs_);
    const size_t tokens = ubatch.n_tokens;
    for (size_t query = 0; query < query_tokens_.size(); ++query) {
        if (const uint32_t i = query_tokens_[query]; query_sequences_[query] == index) {
            query_positions_[query] =
                order.rank_of({ubatch.pos[i], ubatch.pos[tokens + i], ubatch.pos[2 * tokens + i]});
        }
    }
}

bool PlanInput::write_mask_row(int32_t query, bool has_alibi, std::vector<float> & row) const {
    const int64_t position = query_positions_[query];
    const int64_t chunk_start = params_.chunk > 0 ? position / params_.chunk * params_.chunk : 0;
    const int64_t begin = std::max(chunk_start, params_.window > 0 ? position - params_.window + 1 : 0);
    const int64_t end = params_.causal ? position + 1 : INT32_MAX; // Chunked attention is always causal.

    std::fill(row.begin(), row.end(), -INFINITY);
    const auto own_count = run_counts_.begin() + query_sequences_[query];
    const auto first_run = runs_.begin() + std::accumulate(run_counts_.begin(), own_count, 0);
    for (auto run = first_run; run != first_run + *own_count; ++run) {
        const int64_t run_end = std::min(end, int64_t{run->position} + run->length);
        for (int64_t key = std::max<int64_t>(begin, run->position); key < run_end; ++key) {
            const auto cell = static_cast<size_t>(run->slot + key - run->position);
            if (cell >= row.size()) {
                return false;
            }
            row[cell] = has_alibi ? static_cast<float>(-std::abs(position - key)) : 0;
        }
    }
    return true;
}

int64_t PlanInput::needed_length() const {
    int64_t length = 0;
    require_ok(ggml_paged_cuda_tables_length(plan(), &length));
    return length;
}

} // namespace ggml_paged
