#include "cpp/llama/paged_context.h"

#include "cpp/attention/kernel_names.h"
#include "cpp/fused/fused_ops.h"
#include "cpp/llama/exact/exact_graphs.h"
#include "cpp/llama/gpu/on_demand_memory.h"
#include "cpp/llama/graph/known_architectures.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/matmul/dispatch.h"

#include <llama-context.h>
#include <llama-memory.h>
#include <llama-model.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <string_view>

namespace ggml_paged {
namespace {

// Formats ascending layer numbers as, for example, "layers 0-3,7".
std::string list_of(const std::vector<int> & layers) {
    std::string text = layers.size() > 1 ? "layers " : "layer ";
    for (size_t first = 0, last = 0; first < layers.size(); first = ++last) {
        while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) {
            ++last;
        }
        text += (first > 0 ? "," : "") + std::to_string(layers[first]);
        text += last > first ? "-" + std::to_string(layers[last]) : "";
    }
    return text;
}

std::string lost_batches(const Verdict & verdict) {
    std::string text;
    for (size_t kind = 0; kind < verdict.wins.size(); ++kind) {
        if (!verdict.wins[kind]) {
            text += (text.empty() ? "" : " and ") + std::string(batch_kind_names[kind]);
        }
    }
    return text;
}

} // namespace

const PagedContext * PagedContext::of(const llama_context & context) {
    return context.get_cparams().paged.get();
}

PagedContext::PagedContext(const llama_context & context, std::vector<std::shared_ptr<CellTables>> pools, bool exact)
    : context_(context), pools_(std::move(pools)), matmul_(std::make_shared<MatmulDispatch>()),
      fused_ops_(std::make_shared<FusedOps>(matmul_->kernel_name())),
      exact_graphs_(exact ? std::make_shared<ExactGraphs>(*matmul_) : nullptr) {
    is_unknown_ = !is_known_architecture(context.get_model().arch_name());
    const char * kernel = std::getenv("GGML_PAGED_KERNEL");
    keep_stock_attention(kernel != nullptr && kernel == std::string_view("stock") ? "GGML_PAGED_KERNEL is stock"
                                                                                  : nullptr);
}

PagedContext::PagedContext(const llama_context & context, std::string why_no_pool)
    : context_(context), why_no_pool_(std::move(why_no_pool)), matmul_(std::make_shared<MatmulDispatch>()),
      fused_ops_(std::make_shared<FusedOps>(matmul_->kernel_name())) {}

void PagedContext::keep_stock_attention(const char * reason) {
    why_stock_attention_ = reason;
    for (const auto & pool : pools_) {
        pool->set_mask_is_checked(checks_masks());
    }
}

std::shared_ptr<Tables> PagedContext::tables() const {
    return pools_.empty() || pools_[0]->attention_window().slides() ? nullptr : pools_[0];
}

const KvBlocks * PagedContext::content() const {
    return tables() ? &pools_[0]->content() : nullptr;
}

bool PagedContext::has_indexer() const {
    return has_pools() && pools_[0]->has_indexer();
}

CellTables * PagedContext::tables_of(const ggml_tensor * keys) const {
    for (const auto & pool : pools_) {
        if (pool->content().contains(keys)) {
            return pool.get();
        }
    }
    return nullptr;
}

void PagedContext::release_free_memory() const {
    if (tables()) {
        pools_[0]->release_free_memory();
    }
}

std::optional<int64_t> PagedContext::on_demand_bytes() const {
    const OnDemandMemory * memory = tables() ? pools_[0]->on_demand() : nullptr;
    return memory != nullptr ? std::optional(memory->mapped_bytes()) : std::nullopt;
}

void PagedContext::check() const {
    for (const auto & pool : pools_) {
        pool->check();
    }
}

void PagedContext::record_paged(int index, const char * kernel) {
    layers_[index].paged = true;
    layers_[index].detail = kernel;
}

void PagedContext::record_stock(int index, const std::string & reason) {
    layers_[index].paged = false;
    layers_[index].detail = reason;
    has_used_stock_attention_ = true;
}

bool PagedContext::only_reserves(const llm_graph_context & graph) const {
    return graph.res == context_.get_gf_res_reserve();
}

bool PagedContext::reads_all_cells() const {
    return std::any_of(layers_.begin(), layers_.end(), [](const auto & entry) { return entry.second.reads_all_cells; });
}

bool PagedContext::runs_on_one_gpu() const {
    return !layers_.empty() && std::all_of(layers_.begin(), layers_.end(), [&](const auto & entry) {
        return is_cuda_kernel(entry.second.detail) && entry.second.gpu == first_layer().gpu;
    });
}

bool PagedContext::offloads_a_cpu_layer() const {
    return std::any_of(layers_.begin(), layers_.end(), [&](const auto & entry) {
        return entry.second.is_offloaded() &&
               ggml_backend_dev_type(context_.get_model().dev_layer(entry.first)) == GGML_BACKEND_DEVICE_TYPE_CPU;
    });
}

bool PagedContext::may_use_stock_attention() const {
    const auto leaves_some = [](const auto & entry) { return entry.second.leaves_some_batches_to_stock(); };
    return has_used_stock_attention_ || has_indexer() || layers_.empty() ||
           std::any_of(layers_.begin(), layers_.end(), leaves_some);
}

ggml_paged_llama_stats PagedContext::stats() const {
    ggml_paged_llama_stats stats{};
    for (const auto & [index, layer] : layers_) {
        ++(layer.paged ? stats.paged_layers : stats.stock_layers);
    }
    stats.op_runs = op_runs_;
    stats.matmul_runs = matmul_->runs();
    return stats;
}

std::string PagedContext::describe() const {
    if (pools_.empty()) {
        return "nothing is paged: " + why_no_pool_ + matmul_->describe() + fused_ops_->describe();
    }
    std::ostringstream text;
    text << pools_[0]->pool().blocks() << " blocks of " << pools_[0]->pool().block_size() << " tokens";
    if (pools_.size() > 1) {
        text << ", and " << pools_[1]->pool().blocks() << " for the sliding window";
    }
    text << (on_demand_bytes() ? ", with GPU memory on demand" : "");
    text << "; paged attention in " << stats().paged_layers << " of " << layers_.size() << " layers";
    std::map<std::string, std::vector<int>> by_kernel;
    std::map<std::string, std::vector<int>> by_reason;
    std::map<int32_t, std::vector<int>> by_offload;
    std::map<std::string, std::vector<int>> by_lost_batches;
    for (const auto & [index, layer] : layers_) {
        (layer.paged ? by_kernel : by_reason)[layer.detail].push_back(index);
        if (layer.paged && layer.is_offloaded()) {
            by_offload[layer.min_offloaded_tokens.value_or(0)].push_back(index);
        }
        if (layer.paged && layer.verdict && !layer.verdict->wins_all()) {
            by_lost_batches[lost_batches(*layer.verdict)].push_back(index);
        }
    }
    for (const auto & [kernel, layers] : by_kernel) {
        text << ", " << kernel << " kernel" << (by_kernel.size() > 1 ? " in " + list_of(layers) : "");
    }
    text << (checks_masks() && !by_kernel.empty() ? ", checked against this architecture's mask in each batch" : "");
    for (const auto & [reason, layers] : by_reason) {
        text << "; stock attention in " << list_of(layers) << " (" << reason << ")";
    }
    for (const auto & [tokens, layers] : by_offload) {
        text << "; from " << tokens << " tokens a batch, stock attention on the GPU in " << list_of(layers);
    }
    for (const auto & [batches, layers] : by_lost_batches) {
        text << "; stock attention for " << batches << " in " << list_of(layers) << ", as it was faster in the trial";
    }
    if ((reads_all_cells() || has_indexer()) && context_.n_seq_max() > 1) {
        text << (has_indexer() ? "; sparse attention masks" : "; stock attention on this GPU reads")
             << " every sequence's cells, so several long sequences at once may be "
                "faster without paging and with --no-kv-unified";
    }
    text << (is_exact() ? "; exact, with " + exact_graphs_->describe() : matmul_->describe()) << fused_ops_->describe();
    return text.str();
}

bool is_causal(const llama_context & context) {
    return context.get_model().hparams.causal_attn && context.get_cparams().causal_attn;
}

int64_t memory_bytes(const llama_context & context) {
    size_t bytes = 0;
    if (const llama_memory_i * memory = context.get_memory()) {
        for (const auto & [buffer_type, size] : memory->memory_breakdown()) {
            bytes += size;
        }
    }
    return static_cast<int64_t>(bytes);
}

} // namespace ggml_paged
