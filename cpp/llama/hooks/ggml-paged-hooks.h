// The hooks of libllama's own files. Each is called by one added line there, which docs/forks.md lists.
// Most of libllama includes this file, so it holds only declarations.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

struct ggml_backend_buffer_type;
struct ggml_context;
struct ggml_tensor;
struct llama_context;
struct llama_context_params;
struct llama_memory_i;
struct llama_model;
struct llama_ubatch;
struct llm_graph_context;
struct llm_graph_params;
class llama_batch_allocr;
class llama_kv_cache;
class llama_memory_recurrent;
class llm_graph_result;

namespace ggml_paged {
class CellTables;
class PagedContext;
} // namespace ggml_paged

namespace ggml_paged::hooks {

using Cells = std::vector<uint32_t>;
using PlacedTokens = std::vector<std::pair<int32_t, uint32_t>>; // (position, cell)

// Turns on what the paged path implies: a unified KV cache and flash attention.
void adjust_params(const llama_model & model, llama_context_params & params);

// On the paged path, these may return a buffer type whose memory is committed only as it is needed.
ggml_backend_buffer_type * kv_buffer_type(ggml_backend_buffer_type * stock);
ggml_backend_buffer_type * lazy_if_on_cpu(ggml_backend_buffer_type * stock);

// On the paged path, gives the pages of a range that holds only zeros back to the system. It still reads as zeros.
void release_zeros(void * data, size_t bytes);
template <typename... Vectors>
void release_zeros_in(Vectors &... vectors) {
    (release_zeros(vectors.data(), vectors.size() * sizeof(vectors[0])), ...);
}

// Gives each KV cache of a new context its pool. Returns null if the paged path is off.
std::shared_ptr<PagedContext> attach(llama_context & context);

// Logs which layers of the first graph run the op. Throws if the context cannot keep what its options promise.
void report(const llama_model & model, const PagedContext & paged);

// These keep the pool's reference counts. llama_kv_cells calls each just before it changes.
void cell_gains(CellTables & tables, int32_t sequence, int32_t position, uint32_t cell);
void cell_loses(CellTables & tables, int32_t sequence, uint32_t cell);
void cells_clear(CellTables & tables);

// These choose a cell for each token of each micro-batch, and take none. The result is empty if they do not fit.
std::vector<Cells> place_batch(CellTables & tables, const std::vector<llama_ubatch> & ubatches);
Cells place_restored(CellTables & tables, const llama_ubatch & ubatch);

// Frees those of the chosen cells that still hold tokens which the sliding window has passed.
void purge_cells(CellTables & tables, const Cells & cells);

// These are templates because llama_kv_cache::slot_info is a nested type, which cannot be declared ahead.
template <typename SlotInfo>
SlotInfo slot_info(Cells cells) {
    SlotInfo info{};
    if (!cells.empty()) {
        info.resize(1);
        info.idxs[0] = std::move(cells);
    }
    return info;
}

template <typename SlotInfo>
std::vector<SlotInfo> slot_infos(std::vector<Cells> placed) {
    std::vector<SlotInfo> infos;
    infos.reserve(placed.size());
    for (Cells & cells : placed) {
        infos.push_back(slot_info<SlotInfo>(std::move(cells)));
    }
    return infos;
}

// Splits the batch again if one micro-batch would move a recurrent state away from the snapshots that roll back its
// drafts. `max_tokens` and `sequential` are the arguments with which `ubatches` were made.
void keep_rollback_snapshots(llama_memory_recurrent & memory, llama_batch_allocr & batch,
                             std::vector<llama_ubatch> & ubatches, uint32_t max_tokens, bool sequential);

// These copy the shared cells that the sequence is about to shift. They return false if too few cells are free.
bool before_seq_add(llama_memory_i * memory, int32_t sequence, int32_t begin, int32_t end, int32_t delta);
bool before_seq_div(llama_memory_i * memory, int32_t sequence, int32_t begin, int32_t end, int divisor);

// Makes the KV ready for llama.cpp to save it.
void before_save(CellTables & tables);

// Rotates the keys of the cells that have been shifted, and of no others. Returns false to leave the K-shift to stock.
bool shift_keys(llama_context & context, llama_kv_cache & cache);

// These keep an image's tokens in order for an indexer that pools its keys. See sparse/pooled_keys.cpp.
void order_images(const CellTables & indexer, int32_t sequence, PlacedTokens & tokens, size_t pooled);
int64_t rank_of(const PlacedTokens & tokens, int32_t position, uint32_t cell);

// These give MiniMax-M3's graph a stream for each sequence, all over the one pool. See sparse/streams.cpp.
void split_into_streams(llama_batch_allocr & batch, std::vector<llama_ubatch> & ubatches, uint32_t max_tokens);
void share_pool(std::initializer_list<ggml_tensor *> views, int64_t streams);
ggml_tensor * view_of_streams(ggml_context * ctx, ggml_tensor * source, int64_t width, int64_t rows, int64_t streams,
                              size_t row_bytes, size_t stream_bytes, size_t offset);
void map_positions(const CellTables & tables, int32_t sequence, std::vector<int32_t> & cells);
void unmask_positions(const CellTables & tables, int32_t sequence, int32_t last, float * row);

// These are the arguments of llm_graph_context::build_attn_mha that the op needs. The hook may reshape the mask.
struct Attention {
    ggml_tensor *q, *k, *v, *bias, *&mask, *sinks, *v_mla;
    float scale;
    int layer;
};

// The first returns the layer's attention on the paged op, or null to leave the layer to stock. The second returns how
// many cells attention spans for a micro-batch that has just taken the cells `placed`, or 0 to leave that to stock.
ggml_tensor * build_attention(const llm_graph_context & graph, const Attention & attention);
uint32_t mask_columns(const CellTables & tables, const Cells & placed);

// True if the cache's mask must have a column for each cell, and not for each entry of a list of cells.
bool needs_no_cell_lists(const CellTables & tables);

// For an architecture that we do not know, compares the masks of a graph whose inputs are set with the op's plans. If
// they differ, builds the graph again with stock attention. Returns false if the batch cannot be computed.
bool check_masks(llama_context & context, llm_graph_result & graph, const llm_graph_params & params);

// These add each sequence's own adapters to its rows: of `result`, the matmul of `weights` and `x`, or of `rows`, the
// tokens' embeddings from `table`. `experts` is null unless the matmul is a MUL_MAT_ID.
ggml_tensor * add_adapters(const llm_graph_context & graph, ggml_tensor * weights, ggml_tensor * x,
                           ggml_tensor * experts, ggml_tensor * result);
ggml_tensor * adapt_embeddings(const llm_graph_context & graph, ggml_tensor * table, ggml_tensor * rows);

// Hands a finished graph's matmuls to our kernels. In exact mode, they then round alike at every batch size.
void finish_graph(const llm_graph_context & graph);

} // namespace ggml_paged::hooks
