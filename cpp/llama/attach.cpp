// Implements the hooks that run while a llama_context is created. They adjust its parameters, give each KV cache a
// pool, and log what is paged.
#include "cpp/common/arithmetic.h"
#include "cpp/common/version.h"
#include "cpp/llama/exact/exact_graphs.h"
#include "cpp/llama/gpu/on_demand_memory.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/options.h"
#include "cpp/llama/paged_context.h"
#include "cpp/versions/library.h"
#include "cpp/versions/sparse.h"

#include <ggml-paged-hooks.h>
#include <llama-context.h>
#include <llama-impl.h>
#include <llama-model.h>

#include <algorithm>

namespace ggml_paged {
namespace {

using Access = ggml_paged_cache_access;

// Architectures are compared by name in this file, because a fork may lack their enumerators.
bool needs_streams(const llama_model & model) {
    return model.arch_name() == "minimax-m3";
}

// True if the streams cannot lie over one pool, as sparse/streams.cpp lays them. The model's graph numbers the rows of
// a stream's KV heads in f32, which is exact only up to 2^24.
bool needs_split_cache(const llama_model & model, const llama_context_params & params) {
    const int64_t cells = params.n_ctx > 0 ? params.n_ctx : model.hparams.n_ctx_train;
    return needs_streams(model) && (!by_version::has_msa_cache || cells * model.hparams.indexer_n_head > 1 << 24);
}

// Returns the reason why the context's memory cannot have a pool, or null if it can.
const char * why_no_pool(const llama_context & context) {
    const llama_model & model = context.get_model();
    llama_memory_i * memory = context.get_memory();
    if (!context.get_cparams().kv_unified) {
        return "this architecture loses its sparse attention in a unified cache";
    }
    if (model.arch_name() == "dflash") {
        return "this draft model changes how its mask is filled";
    }
    if (memory == nullptr || llama_model_is_recurrent(&model)) {
        return "this model has no KV cache";
    }
    const std::vector<llama_kv_cache *> caches = caches_of(*memory);
    if (caches.empty()) {
        return "this architecture has a KV cache of its own kind";
    }
    return Access::borrows_cells(*caches[0]) ? "this context shares another's cells" : nullptr;
}

// Returns the reason why the context cannot run in exact mode, or null if it can.
const char * why_not_exact(const llama_context & context) {
    if (!context.get_cparams().causal_attn) {
        return "without causal attention, a token sees the rest of its batch";
    }
    const std::string name = context.get_model().arch_name();
    if (name == "minimax-01" || name == "plamo2") {
        return "the result of this architecture's recurrent layers depends on where a batch ends";
    }
    return nullptr;
}

// An indexer's cache may have V tensors, but nothing is written to them.
KvBlocks kv_blocks_of(llama_context & context, const llama_kv_cache & cache, const llama_kv_cache * indexer,
                      int32_t block_size) {
    std::vector<ggml_tensor *> by_rows;
    std::vector<ggml_tensor *> by_columns;
    for (const auto & layer : Access::layers(cache)) {
        by_rows.push_back(layer.k);
        if (layer.v == nullptr) {
            continue;
        }
        if (Access::transposes_v(cache)) {
            by_columns.push_back(layer.v);
        } else {
            by_rows.push_back(layer.v);
        }
    }
    if (indexer != nullptr) {
        for (const auto & layer : Access::layers(*indexer)) {
            by_rows.push_back(layer.k);
        }
    }
    const bool has_m_rope = context.get_model().hparams.n_pos_per_embd() > 1;
    return {std::move(by_rows), by_columns, block_size, has_m_rope ? cache.get_size() : 0,
            [&context] { context.synchronize(); }};
}

std::shared_ptr<CellTables> add_pool(llama_context & context, const llama_kv_cache & cache, const Options & options) {
    llama_kv_cells & cells = Access::cells(cache);
    const Window window = Access::window(cache);
    const int64_t max_blocks = window.slides() ? INT32_MAX : ceil_div(options.max_cells, options.block_size);
    const auto blocks = static_cast<int32_t>(std::min<int64_t>(cells.size() / options.block_size, max_blocks));
    const by_version::SparseMemory sparse = by_version::sparse_parts_of(*context.get_memory());
    const llama_kv_cache * indexer = &cache == sparse.attention ? sparse.indexer : nullptr;
    KvBlocks content = kv_blocks_of(context, cache, indexer, options.block_size);
    cells.paged = std::make_shared<CellTables>(context, cells, blocks, std::move(content), window,
                                               !window.slides() && is_causal(context));
    if (indexer != nullptr) {
        cells.paged->pair_with_indexer(Access::cells(*indexer), sparse.stale_from);
    }
    return cells.paged;
}

// Memory comes on demand only to a pool that the scheduler budgets, since any other would fail requests if it shrank.
// An indexer that pools its keys also writes to free cells, which must have memory.
void claim_on_demand(const llama_context & context, const llama_kv_cache & cache, OnDemandMemory::Buffers & buffers) {
    CellTables & tables = *Access::cells(cache).paged;
    if (tables.can_share() && !tables.has_indexer() && !Access::transposes_v(cache)) {
        const auto cells_ahead = static_cast<int32_t>(2 * context.n_batch());
        tables.set_on_demand(OnDemandMemory::claim(buffers, tables.content().tensors(), cells_ahead));
    }
}

// Some graphs compute their sparse layers without the function in which attention's hook lies.
void record_sparse_layers(llama_memory_i & memory, PagedContext & paged) {
    if (const llama_kv_cache * indexer = by_version::sparse_parts_of(memory).indexer) {
        for (const auto & layer : Access::layers(*indexer)) {
            paged.record_stock(static_cast<int>(layer.il), sparse_attention);
        }
    }
}

// Metal copies each sequence's listed cells into a buffer, and reserves that for every sequence at the size of the
// whole pool. Stock's split caches take no such buffer.
bool gathers_cell_lists(const llama_model & model) {
    for (size_t layer = 0; layer < model.layers.size(); ++layer) {
        ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(model.dev_layer(static_cast<int>(layer)));
        if (registry != nullptr && std::string_view(ggml_backend_reg_name(registry)) == "MTL") {
            return true;
        }
    }
    return false;
}

void map_whole(const OnDemandMemory::Buffers & buffers) {
    for (const auto & buffer : buffers) {
        buffer->map_all();
    }
}

} // namespace

void hooks::adjust_params(const llama_model & model, llama_context_params & params) {
    if (!current_options().enabled) {
        return;
    }
    if (params.n_outputs_max > 0 && params.n_outputs_max < params.n_batch) {
        params.n_outputs_max = std::min(params.n_outputs_max + spare_outputs, params.n_batch);
    }
    if (needs_split_cache(model, params)) {
        params.kv_unified = false; // --kv-paged asked for a unified cache before the model was known.
        return;
    }
    params.kv_unified = true;
    // The op needs V untransposed, which is how flash attention stores it. AUTO, unlike ENABLED, still lets a device
    // without flash attention decline it.
    if (params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED) {
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_AUTO;
    }
}

std::shared_ptr<PagedContext> hooks::attach(llama_context & context) {
    const Options options = current_options();
    if (!options.enabled) {
        return nullptr;
    }
    if (!options.stock_is_unified && gathers_cell_lists(context.get_model())) {
        by_version::use_no_cell_lists(const_cast<llama_cparams &>(context.get_cparams()), by_version::best);
    }
    OnDemandMemory::Buffers buffers = OnDemandBuffer::take_new();
    if (const char * reason = why_no_pool(context)) {
        if (options.exact) {
            refuse_exact_mode(reason);
        }
        map_whole(buffers);
        return std::make_shared<PagedContext>(context, reason);
    }
    if (const char * reason = options.exact ? why_not_exact(context) : nullptr) {
        refuse_exact_mode(reason);
    }
    std::vector<std::shared_ptr<CellTables>> pools;
    for (const llama_kv_cache * cache : caches_of(*context.get_memory())) {
        pools.push_back(add_pool(context, *cache, options));
        claim_on_demand(context, *cache, buffers);
    }
    map_whole(buffers);
    if (needs_streams(context.get_model())) { // From now on, only the graph and its masks read this setting.
        const_cast<llama_cparams &>(context.get_cparams()).kv_unified = false;
    }
    auto paged = std::make_shared<PagedContext>(context, std::move(pools), options.exact);
    record_sparse_layers(*context.get_memory(), *paged);
    return paged;
}

// The line is logged as a warning, because llama.cpp's programs hide the library's info lines by default.
void hooks::report(const llama_model & model, const PagedContext & paged) {
    if (paged.is_exact() && (paged.stats().stock_layers > 0 || paged.stats().paged_layers == 0)) {
        refuse_exact_mode("every attention layer must run the paged op, but there are " + paged.describe());
    }
    for (const auto & pool : paged.pools()) {
        if (pool->on_demand() != nullptr) {
            pool->on_demand()->require_room();
        }
    }
    if (!by_version::is_only_measured(model)) {
        LLAMA_LOG_WARN("ggml-paged: %s; version %s\n", paged.describe().c_str(), version());
        if (current_options().on_demand && !paged.on_demand_bytes()) {
            LLAMA_LOG_WARN("ggml-paged: no GPU memory comes on demand: that needs causal full-attention layers, with "
                           "their cache on a CUDA GPU that has virtual memory management\n");
        }
    }
}

} // namespace ggml_paged
