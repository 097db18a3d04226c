#include "cpp/llama/paged_context.h"

#include <llama-context.h>
#include <llama-memory.h>

#include <sstream>
#include <vector>

namespace ggml_paged {
namespace {

// "0-3,7"
std::string list_of(const std::vector<int> & layers) {
    std::string text;
    for (size_t first = 0, last = 0; first < layers.size(); first = ++last) {
        while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) {
            ++last;
        }
        text += (first > 0 ? "," : "") + std::to_string(layers[first]);
        text += last > first ? "-" + std::to_string(layers[last]) : "";
    }
    return text;
}

} // namespace

const PagedContext * PagedContext::of(const llama_context & context) {
    return context.get_cparams().paged.get();
}

void PagedContext::record_paged(int layer, const char * kernel) {
    layers_[layer] = nullptr;
    kernel_ = kernel;
}

void PagedContext::record_stock(int layer, const char * reason) {
    layers_[layer] = reason;
}

ggml_paged_llama_stats PagedContext::stats() const {
    ggml_paged_llama_stats stats{};
    for (const auto & [layer, reason] : layers_) {
        ++(reason == nullptr ? stats.paged_layers : stats.stock_layers);
    }
    stats.op_runs = op_runs_;
    return stats;
}

std::string PagedContext::describe() const {
    if (!tables_) {
        return "nothing is paged: " + why_no_pool_;
    }
    std::ostringstream text;
    const int32_t paged_layers = stats().paged_layers;
    text << tables_->pool().blocks() << " blocks of " << tables_->pool().block_size() << " tokens; paged attention in "
         << paged_layers << " of " << layers_.size() << " layers";
    if (paged_layers > 0) {
        text << ", " << kernel_ << " kernel";
    }
    std::map<std::string, std::vector<int>> by_reason;
    for (const auto & [layer, reason] : layers_) {
        if (reason != nullptr) {
            by_reason[reason].push_back(layer);
        }
    }
    for (const auto & [reason, layers] : by_reason) {
        text << "; stock attention in " << (layers.size() > 1 ? "layers " : "layer ") << list_of(layers) << " ("
             << reason << ")";
    }
    return text.str();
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
