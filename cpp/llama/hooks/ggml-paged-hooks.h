// All that libllama's own files see of ggml-paged. Each hook is one line there; docs/forks.md says where.
// Most of libllama includes this file, so it declares only.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

struct ggml_backend_buffer_type;
struct ggml_tensor;
struct llama_context;
struct llama_context_params;
struct llama_memory_i;
struct llama_model;
struct llama_ubatch;
struct llm_graph_context;
class llama_batch_allocr;
class llama_kv_cache;
class llama_memory_recurrent;

namespace ggml_paged {

class CellTables;
class PagedContext;

namespace hooks {

// Turns on what the paged path implies.
void adjust_params(const llama_model & model, llama_context_params & params);

// On the CPU, memory that is committed only as it is written.
ggml_backend_buffer_type * kv_buffer_type(ggml_backend_buffer_type * stock);

// Gives each of a new context's caches its pool. Null if the paged path is off.
std::shared_ptr<PagedContext> attach(llama_context & context);

// Logs what is paged, once the first graph has shown it. Throws if exact mode cannot keep its promise.
void report(const llama_model & model, const PagedContext & paged);

// Each is called just before the cells change.
void cell_gains(CellTables & tables, int32_t sequence, int32_t position, uint32_t cell);
void cell_loses(CellTables & tables, int32_t sequence, uint32_t cell);
void cells_clear(CellTables & tables);

using Cells = std::vector<uint32_t>;

// For each micro-batch, a cell for each token; or nothing at all. Changes nothing.
std::vector<Cells> place_batch(CellTables & tables, const std::vector<llama_ubatch> & ubatches);
Cells place_restored(CellTables & tables, const llama_ubatch & ubatch);

// Empties cells that were placed, of tokens that have left the sliding window.
void vacate(CellTables & tables, const Cells & cells);

// Templates only because llama_kv_cache::slot_info is a nested type, which cannot be declared ahead.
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

// Splits the batch anew if a micro-batch would cost an earlier one the snapshots by which it rolls back its drafts.
// `most_tokens` and `sequential` are the arguments with which `ubatches` were made.
void keep_rollback_snapshots(llama_memory_recurrent & memory, llama_batch_allocr & batch,
                             std::vector<llama_ubatch> & ubatches, uint32_t most_tokens, bool sequential);

// Gives the sequence its own copy of the shared cells that the call is about to move. False if there is no room.
bool before_seq_add(llama_memory_i * memory, int32_t sequence, int32_t begin, int32_t end, int32_t delta);
bool before_seq_div(llama_memory_i * memory, int32_t sequence, int32_t begin, int32_t end, int divisor);

// In exact mode, the keys that are not to be shifted return to what they are now when the result is dropped.
std::shared_ptr<void> keep_unshifted_keys(const llama_context & context, const llama_kv_cache & cache);

// The arguments of llm_graph_context::build_attn_mha that matter to us.
struct Attention {
    ggml_tensor * q;
    ggml_tensor * k;
    ggml_tensor * v;
    ggml_tensor * bias;
    ggml_tensor * mask;
    ggml_tensor * sinks;
    ggml_tensor * v_mla;
    float scale;
    int layer;
};

// The layer's attention on the paged op, or null to leave it to stock.
ggml_tensor * build_attention(const llm_graph_context & graph, const Attention & attention);

// In exact mode, holds each of a finished graph's matrix products to one way of rounding.
void finish_graph(const llm_graph_context & graph);

} // namespace hooks
} // namespace ggml_paged
