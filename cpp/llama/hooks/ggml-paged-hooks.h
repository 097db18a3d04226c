// All that libllama's own files see of ggml-paged. Each hook is one line there; _hooks.py says where.
// Most of libllama includes this file, so it declares only.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

struct ggml_backend_buffer_type;
struct ggml_tensor;
struct llama_context_params;
struct llama_memory_i;
struct llama_model;
struct llama_ubatch;
struct llm_graph_context;

namespace ggml_paged {

class CellTables;
class PagedContext;

namespace hooks {

// Turns on what the paged path implies.
void adjust_params(const llama_model & model, llama_context_params & params);

// On the CPU, memory that is committed only as it is written.
ggml_backend_buffer_type * kv_buffer_type(ggml_backend_buffer_type * stock);

// Gives a new context's cache its pool. Null if the paged path is off.
std::shared_ptr<PagedContext> attach(const llama_model & model, llama_memory_i * memory);

// Logs what is paged, once the first graph has shown it.
void report(const llama_model & model, const PagedContext & paged);

// Each is called just before the cells change.
void cell_gains(CellTables & tables, int32_t sequence, int32_t position, uint32_t cell);
void cell_loses(CellTables & tables, int32_t sequence, uint32_t cell);
void cells_clear(CellTables & tables);

// A free cell for each token, or none at all. Changes nothing.
std::vector<uint32_t> place(CellTables & tables, const llama_ubatch & ubatch);

// A template only because llama_kv_cache::slot_info is a nested type, which cannot be declared ahead.
template <typename SlotInfo>
SlotInfo find_slot(CellTables & tables, const llama_ubatch & ubatch) {
    SlotInfo info{};
    std::vector<uint32_t> cells = place(tables, ubatch);
    if (!cells.empty()) {
        info.resize(1);
        info.idxs[0] = std::move(cells);
    }
    return info;
}

// The dry run lets a micro-batch see the cells of those before it, so a lone one needs none. Its cost grows with the
// limit on sequences.
template <typename SlotInfo>
std::vector<SlotInfo> prepare_alone(SlotInfo info) {
    return info.empty() ? std::vector<SlotInfo>() : std::vector<SlotInfo>{std::move(info)};
}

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

} // namespace hooks
} // namespace ggml_paged
