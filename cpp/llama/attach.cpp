// The hooks that run while a context is created.
#include "cpp/llama/cell_tables.h"
#include "cpp/llama/paged_context.h"
#include "cpp/llama/switch.h"

#include <ggml-paged-hooks.h>
#include <llama-impl.h>
#include <llama-kv-cache-iswa.h>
#include <llama-kv-cache.h>
#include <llama-memory-hybrid-iswa.h>
#include <llama-memory-hybrid.h>
#include <llama-model.h>

#include <algorithm>
#include <typeinfo>

// A friend of the cache, which alone knows these: the model's hyperparameters may say otherwise.
struct ggml_paged_cache_access {
    static bool slides(const llama_kv_cache & cache) { return cache.swa_type != LLAMA_SWA_TYPE_NONE; }
    static bool borrows_cells(const llama_kv_cache & cache) { return cache.other != nullptr; }
    static bool transposes_v(const llama_kv_cache & cache) { return cache.v_trans; }

    static std::vector<ggml_tensor *> tensors(const llama_kv_cache & cache) {
        std::vector<ggml_tensor *> all;
        for (const auto & layer : cache.layers) {
            all.insert(all.end(), {layer.k, layer.v});
        }
        all.erase(std::remove(all.begin(), all.end(), nullptr), all.end());
        return all;
    }
};

namespace ggml_paged {
namespace {

// By name, because a fork may lack the enumerators.
const char * why_architecture_is_stock(const llama_model & model) {
    const std::string name = model.arch_name();
    if (name == "minimax-m3") {
        return "this architecture loses its sparse attention in a unified cache";
    }
    if (name == "dflash") {
        return "this draft model changes how its mask is filled";
    }
    return nullptr;
}

// Exactly that type: a subclass may keep a second cache whose cells must mirror the first.
template <typename Memory>
Memory * as(llama_memory_i & memory) {
    return typeid(memory) == typeid(Memory) ? static_cast<Memory *>(&memory) : nullptr;
}

// The cache of the layers that see their whole sequence.
llama_kv_cache * full_attention_cache(llama_memory_i & memory) {
    if (auto * windowed = as<llama_kv_cache_iswa>(memory)) {
        return windowed->get_base();
    }
    if (auto * hybrid = as<llama_memory_hybrid_iswa>(memory)) {
        return hybrid->get_mem_attn()->get_base();
    }
    auto * hybrid = as<llama_memory_hybrid>(memory);
    return hybrid != nullptr ? hybrid->get_mem_attn() : as<llama_kv_cache>(memory);
}

const char * why_no_pool(const llama_model & model, llama_memory_i * memory) {
    if (const char * reason = why_architecture_is_stock(model)) {
        return reason;
    }
    if (memory == nullptr || llama_model_is_recurrent(&model)) {
        return "this model has no KV cache";
    }
    const llama_kv_cache * cache = full_attention_cache(*memory);
    if (cache == nullptr) {
        return "this architecture has a KV cache of its own kind";
    }
    if (ggml_paged_cache_access::slides(*cache)) {
        return "this model's only KV cache is a sliding window";
    }
    return ggml_paged_cache_access::borrows_cells(*cache) ? "this context shares another's cells" : nullptr;
}

} // namespace

void hooks::adjust_params(const llama_model & model, llama_context_params & params) {
    if (!current_options().enabled) {
        return;
    }
    if (model.arch_name() == "minimax-m3") {
        params.kv_unified = false; // the flag has set it, before the model was known
        return;
    }
    params.kv_unified = true;
    // For V's layout. Not "enabled", so that a device without flash attention can still decline it.
    if (params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED) {
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_AUTO;
    }
}

std::shared_ptr<PagedContext> hooks::attach(const llama_model & model, llama_memory_i * memory) {
    const Options options = current_options();
    if (!options.enabled) {
        return nullptr;
    }
    if (const char * reason = why_no_pool(model, memory)) {
        return std::make_shared<PagedContext>(reason);
    }
    const llama_kv_cache & cache = *full_attention_cache(*memory);
    auto & cells = const_cast<llama_kv_cells &>(cache.get_cells(0));
    const auto blocks = static_cast<int32_t>(std::min<int64_t>(cells.size() / options.block_size, options.max_blocks));
    const bool by_rows = !ggml_paged_cache_access::transposes_v(cache);
    const auto content = std::make_shared<KvBlocks>(
        by_rows ? ggml_paged_cache_access::tensors(cache) : std::vector<ggml_tensor *>(), options.block_size);
    const bool shares = by_rows && &cache == memory && model.hparams.causal_attn &&
                        model.hparams.n_pos_per_embd() == 1 && content->block_bytes() > 0;
    cells.paged = std::make_shared<CellTables>(*memory, cells, blocks, options.block_size, content, shares);

    std::set<const ggml_tensor *> key_tensors;
    for (const uint32_t layer : cache.get_layer_ids()) {
        key_tensors.insert(cache.get_k_storage(static_cast<int32_t>(layer)));
    }
    return std::make_shared<PagedContext>(cells.paged, content, std::move(key_tensors));
}

// As a warning, because llama.cpp's programs hide the library's lesser lines unless asked.
void hooks::report(const llama_model & model, const PagedContext & paged) {
    if (!model.no_alloc()) {
        LLAMA_LOG_WARN("ggml-paged: %s\n", paged.describe().c_str());
    }
}

} // namespace ggml_paged
