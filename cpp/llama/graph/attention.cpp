// The hook that puts the paged op in place of a layer's attention, or records why stock's stays.
#include "cpp/attention/kernel_names.h"
#include "cpp/attention/tensor_rows.h"
#include "cpp/common/error.h"
#include "cpp/llama/gpu/on_demand_buffer.h"
#include "cpp/llama/graph/inputs.h"
#include "cpp/llama/graph/mask_check.h"
#include "cpp/llama/graph/offload.h"
#include "cpp/llama/graph/plan_input.h"
#include "cpp/llama/graph/slopes_input.h"
#include "cpp/llama/memory/lazy_memory.h"
#include "cpp/llama/options.h"
#include "cpp/llama/paged_context.h"
#include "cpp/llama/trial/batch_kind.h"
#include "cpp/llama/trial/records.h"
#include "cpp/versions/library.h"
#include "ggml_paged/cuda.h"

#include <ggml-cpp.h>
#include <ggml-paged-hooks.h>
#include <llama-context.h>
#include <llama-cparams.h>
#include <llama-graph.h>
#include <llama-hparams.h>
#include <llama-model.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <functional>

namespace ggml_paged {
namespace {

// True if this is the mask that the KV cache fills, and the model has not edited it.
bool is_plain_mask(const ggml_tensor * mask) {
    return mask != nullptr && mask->op == GGML_OP_NONE && std::strcmp(mask->name, plain_mask_name) == 0;
}

// Gemma 4's layers that read another layer's KV are computed only for the batch's outputs. Their mask has those tokens'
// rows of the plain mask.
bool has_only_outputs(const llm_graph_context & graph, const hooks::Attention & attention, const PagedContext & paged) {
    const ggml_tensor * mask = attention.mask;
    return mask != nullptr && mask->op == GGML_OP_NONE && !is_plain_mask(mask) &&
           ggml_nrows(mask) == attention.q->ne[2] && !graph.hparams.has_kv(attention.layer) &&
           paged.context().get_model().arch_name() == "gemma4";
}

ggml_paged_plan_params plan_params_of(const llm_graph_context & graph, const hooks::Attention & attention,
                                      PagedContext & paged, int32_t cuda_device, const char * kernel) {
    const CellTables & tables = *paged.tables_of(attention.k->view_src);
    ggml_paged_plan_params params;
    ggml_paged_plan_defaults(&params, sizeof(params));
    params.queries = static_cast<int32_t>(attention.q->ne[2]);
    params.slots = tables.pool().cells();
    params.heads = static_cast<int32_t>(attention.q->ne[1]);
    params.kv_heads = static_cast<int32_t>(attention.k->ne[1]);
    params.k_dim = static_cast<int32_t>(attention.k->ne[0]);
    params.v_dim = static_cast<int32_t>(attention.v->ne[0]);
    params.causal = graph.cparams.causal_attn;
    const Window & window = tables.attention_window();
    params.window = window.type == LLAMA_SWA_TYPE_STANDARD ? static_cast<int32_t>(window.size) : 0;
    params.chunk = window.type == LLAMA_SWA_TYPE_CHUNKED ? window.size : 0;
    params.threads = threads_for(graph.cparams, graph.ubatch);
    params.run_counter = paged.op_counter();
    params.cuda_device = cuda_device;
    params.kernel = kernel;
    params.exact = paged.is_exact();
    return params;
}

float softcap_of(const llama_hparams & hparams) {
    return hparams.attn_soft_cap ? hparams.f_attn_logit_softcapping : 0;
}

const PlanInput & plan_for(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged,
                           int32_t cuda_device, const char * kernel) {
    const CellTables & tables = *paged.tables_of(attention.k->view_src);
    const ggml_paged_plan_params params = plan_params_of(graph, attention, paged, cuda_device, kernel);
    const auto slices = static_cast<int32_t>(has_only_outputs(graph, attention, paged) ? attention.mask->ne[3] : 0);
    const auto matches = [&](const PlanInput & known) { return known.matches(tables, params, slices); };
    return input_for<PlanInput>(graph, matches, graph, std::ref(paged), tables, params, slices);
}

ggml_tensor * slopes_for(const llm_graph_context & graph, int64_t heads) {
    const auto matches = [&](const SlopesInput & known) { return known.tensor()->ne[0] == heads; };
    return input_for<SlopesInput>(graph, matches, graph.ctx0, heads, graph.hparams.f_max_alibi_bias).tensor();
}

// Widens llama.cpp's view of K or V, which ends near the last cell in use, to the whole pool. The graph can then be
// reused however much the sequences grow.
ggml_tensor * whole_pool(ggml_context * ctx, const ggml_tensor & view, const Pool & pool) {
    return ggml_view_3d(ctx, view.view_src, view.ne[0], view.ne[1], pool.cells(), view.nb[1], view.nb[2],
                        view.view_offs);
}

// Makes llama.cpp allocate and fill the plain masks, which it does only for tensors in the graph. Paged layers do not
// use them, but a model may read one on the host to make a mask of its own.
void keep_plain_masks(const llm_graph_context & graph) {
    for (ggml_tensor * t = ggml_get_first_tensor(graph.ctx0); t != nullptr; t = ggml_get_next_tensor(graph.ctx0, t)) {
        if (is_plain_mask(t)) {
            ggml_build_forward_expand(graph.gf, t);
        }
    }
}

bool can_read(ggml_type type) {
    static const auto is_readable = [] {
        std::array<bool, GGML_TYPE_COUNT> all{};
        for (size_t i = 0; i < all.size(); ++i) { // An unused number has a block size of 0, and perhaps no name.
            const auto each = static_cast<ggml_type>(i);
            all[i] = ggml_blck_size(each) > 0 && by_version::is_upstream_type(each) && converter_of(each) != nullptr;
        }
        return all;
    }();
    return is_readable[type];
}

// Returns the reason why the layer must keep stock attention, or null if the op can compute it.
const char * why_stock(const llm_graph_context & graph, const hooks::Attention & attention,
                       const PagedContext & paged) {
    const CellTables * tables = paged.tables_of(attention.k->view_src);
    if (tables == nullptr || attention.v->view_src == nullptr) {
        return "keys outside the KV cache";
    }
    const llama_hparams & hparams = graph.hparams;
    const Window & window = tables->attention_window();
    const bool is_chunked = window.type == LLAMA_SWA_TYPE_CHUNKED;
    const bool has_known_mask = (is_plain_mask(attention.mask) && attention.q->ne[2] == graph.n_tokens) ||
                                has_only_outputs(graph, attention, paged);
    const std::pair<bool, const char *> obstacles[] = {
        {tables->has_indexer() && !has_known_mask, sparse_attention},
        {paged.why_stock_attention() != nullptr, paged.why_stock_attention()},
        {window.slides() && (window.size == 0 || (window.type != LLAMA_SWA_TYPE_STANDARD && !is_chunked)),
         "this kind of window"},
        {!graph.cparams.causal_attn && (is_chunked || !by_version::is_non_causal_everywhere(hparams, by_version::best)),
         "this kind of non-causal attention"},
        // Windows and ALiBi measure distances between positions, which ImageOrder's ranks would change.
        {hparams.n_pos_per_embd() > 1 && (window.slides() || hparams.use_alibi), "M-RoPE with a window or ALiBi"},
        {attention.bias != nullptr, "attention bias"},
        {attention.v->nb[1] > attention.v->nb[2], "this architecture has no flash attention"},
        {!has_known_mask, "the model edits the mask"},
        {!can_read(attention.k->type) || !can_read(attention.v->type), "this KV type"},
    };
    for (const auto & [applies, reason] : obstacles) {
        if (applies) {
            return reason;
        }
    }
    return nullptr;
}

// MLA attends over compressed values, which each head's matrix then expands.
ggml_tensor * expand_values(ggml_context * ctx, ggml_tensor * matrices, ggml_tensor * output) {
    ggml_tensor * by_head = ggml_mul_mat(ctx, matrices, ggml_permute(ctx, output, 0, 2, 1, 3));
    return ggml_cont(ctx, ggml_permute(ctx, by_head, 0, 2, 1, 3));
}

// Adds the paged op to the graph on `backend`, where the layer's KV cache is. Throws if the op cannot run there.
ggml_tensor * add_op(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged,
                     ggml_backend_t backend, int32_t cuda_device, const char * kernel) {
    const CellTables & tables = *paged.tables_of(attention.k->view_src);
    const PlanInput & input = plan_for(graph, attention, paged, cuda_device, kernel);
    ggml_paged_attention_params params;
    ggml_paged_attention_defaults(&params, sizeof(params));
    params.scale = attention.scale;
    params.softcap = softcap_of(graph.hparams);
    params.alibi_slopes = graph.hparams.use_alibi ? slopes_for(graph, attention.q->ne[1]) : nullptr;
    params.sinks = attention.sinks;
    params.cuda_tables = input.cuda_tables();
    ggml_tensor * k = whole_pool(graph.ctx0, *attention.k, tables.pool());
    ggml_tensor * v = whole_pool(graph.ctx0, *attention.v, tables.pool());
    ggml_tensor * output = ggml_paged_attention(graph.ctx0, attention.q, k, v, input.plan(), &params);
    if (output == nullptr) {
        fail(GGML_PAGED_UNSUPPORTED, ggml_paged_last_error());
    }
    require_hooks(backend, *output);
    paged.record_paged(attention.layer, ggml_paged_plan_kernel(input.plan()));
    if (paged.checks_masks()) {
        const auto any = [](const MaskCheck &) { return true; };
        input_for<MaskCheck>(graph, any, paged.context()).add(graph, attention.mask, input);
    }

    // Pin the node to the KV cache's back end, or ggml's scheduler might copy the whole cache to another.
    ggml_backend_sched_set_tensor_backend(graph.sched, output->view_src != nullptr ? output->view_src : output,
                                          backend);
    if (attention.v_mla != nullptr) {
        output = expand_values(graph.ctx0, attention.v_mla, output);
    }
    ggml_tensor * result = ggml_reshape_2d(graph.ctx0, output, output->ne[0] * output->ne[1], output->ne[2]);
    ggml_build_forward_expand(graph.gf, result);
    return result;
}

// Returns the back end whose default buffer type is `memory`, or null. A KV cache that is split by heads over several
// GPUs has a different buffer type, and so gets null.
ggml_backend_t backend_for_buffer_type(const llm_graph_context & graph, ggml_backend_buffer_type_t memory) {
    for (int i = 0; i < ggml_backend_sched_get_n_backends(graph.sched); ++i) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(graph.sched, i);
        if (ggml_backend_get_default_buffer_type(backend) == memory) {
            return backend;
        }
    }
    return nullptr;
}

ggml_tensor * leave_to_stock(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged,
                             const std::string & reason) {
    paged.record_stock(attention.layer, reason);
    // llama.cpp has sized its views for a graph without a mask, so stock attention will read every cell.
    CellTables * tables = paged.tables_of(attention.k->view_src);
    if (tables != nullptr && tables->needs_no_mask() && !paged.only_reserves(graph)) {
        tables->commit_whole_pool();
    }
    if (paged.stats().paged_layers > 0 && !is_plain_mask(attention.mask) && reason != sparse_attention) {
        keep_plain_masks(graph);
    }
    return nullptr;
}

// ggml-cuda and Metal convert KV that is not f16, up to the last cell in use, even if they then read only listed cells.
void record_stock_on_gpu(const llm_graph_context & graph, const hooks::Attention & attention,
                         PagedContext::Layer & layer) {
    layer.reads_all_cells = !by_version::skips_other_sequences(graph.cparams, by_version::best) ||
                            attention.k->type != GGML_TYPE_F16 || attention.v->type != GGML_TYPE_F16;
}

// Leaves this batch to stock attention on a GPU, in a layer that runs the op for other batches.
ggml_tensor * leave_batch_to_stock(const llm_graph_context & graph, const hooks::Attention & attention,
                                   PagedContext::Layer & layer) {
    record_stock_on_gpu(graph, attention, layer);
    if (!is_plain_mask(attention.mask)) {
        keep_plain_masks(graph);
    }
    return nullptr;
}

// Handles a layer whose KV cache is on the CPU. Our node is pinned there, or ggml would copy the whole pool to a GPU.
// So a batch that is large enough for stock's attention to run on a GPU is left to stock. So are the graphs with which
// llama.cpp probes for flash attention, or it would conclude that the GPU supports every kind.
ggml_tensor * attend_on_cpu(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged) {
    PagedContext::Layer & layer = paged.layer(attention.layer);
    if (!layer.min_offloaded_tokens) {
        layer.min_offloaded_tokens =
            paged.is_exact() ? INT32_MAX : min_offloaded_tokens(graph, paged.context().get_model(), attention.layer);
    }
    const bool is_probe = by_version::probes_attention(graph.cparams, by_version::best);
    if (graph.n_tokens < *layer.min_offloaded_tokens && !(is_probe && *layer.min_offloaded_tokens < INT32_MAX)) {
        return add_op(graph, attention, paged, graph.backend_cpu, -1, nullptr);
    }
    if (!layer.paged) {
        paged.record_paged(attention.layer,
                           ggml_paged_plan_kernel(plan_for(graph, attention, paged, -1, nullptr).plan()));
    }
    return leave_batch_to_stock(graph, attention, layer);
}

bool has_flash_attention(ggml_backend_t backend, const hooks::Attention & attention) {
    constexpr int64_t cells = cell_padding;
    constexpr int64_t queries = 64;
    const ggml_context_ptr owner(ggml_init({5 * ggml_tensor_overhead(), nullptr, true}));
    ggml_context * ctx = owner.get();
    const auto like = [&](const ggml_tensor * t, int64_t rows) {
        return ggml_new_tensor_3d(ctx, t->type, t->ne[0], rows, t->ne[1]);
    };
    return ggml_backend_supports_op(backend, ggml_flash_attn_ext(ctx, like(attention.q, queries),
                                                                 like(attention.k, cells), like(attention.v, cells),
                                                                 ggml_new_tensor_2d(ctx, GGML_TYPE_F16, cells, queries),
                                                                 1, 0, 0));
}

// Our plain kernel is slower than ggml-cuda's attention. So it runs only on request, or for a quantised cache that
// ggml-cuda cannot read, where stock would refuse the context or attend on the CPU.
bool may_use_plain_kernel(ggml_backend_t backend, const hooks::Attention & attention) {
    const char * requested = std::getenv("GGML_PAGED_KERNEL");
    return (requested != nullptr && std::strcmp(requested, cuda_plain_kernel) == 0) ||
           (ggml_is_quantized(attention.v->type) && !has_flash_attention(backend, attention));
}

// A user who names a CUDA kernel gets it without a trial.
Verdict verdict_of(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged,
                   int32_t device, const char * kernel) {
    if (const char * requested = std::getenv("GGML_PAGED_KERNEL"); requested != nullptr && is_cuda_kernel(requested)) {
        return Verdict::unopposed("GGML_PAGED_KERNEL names it");
    }
    const llama_hparams & hparams = graph.hparams;
    return verdict_for(paged.layer(attention.layer).gpu,
                       {plan_params_of(graph, attention, paged, device, kernel), attention.k->type, attention.v->type,
                        attention.scale, softcap_of(hparams), hparams.use_alibi ? hparams.f_max_alibi_bias : 0,
                        attention.sinks != nullptr});
}

// If stock attention will run at all, the graphs with which llama.cpp probes for flash attention must have it.
bool is_for_our_kernel(const llm_graph_context & graph, const CellTables & tables, const Verdict & verdict) {
    if (verdict.wins_all() || by_version::probes_attention(graph.cparams, by_version::best)) {
        return verdict.wins_all();
    }
    const auto matches = [&](const BatchKindInput & known) { return &known.tables() == &tables; };
    return verdict.wins_at(input_for<BatchKindInput>(graph, matches, tables, graph.ubatch).kind());
}

// Handles a layer whose KV cache is on a GPU. Where our kernels cannot run or would be slower, stock attention stays.
ggml_tensor * attend_on_gpu(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged,
                            ggml_backend_t backend) {
    PagedContext::Layer & layer = paged.layer(attention.layer);
    std::string reason = layer.detail;
    int32_t device = -1;
    if (backend == nullptr) {
        reason = "no kernel for this device";
    } else if (ggml_paged_cuda_device_of(ggml_backend_get_device(backend), &device) != GGML_PAGED_OK) {
        reason = std::string("no kernel for this device: ") + ggml_paged_last_error();
    } else if (!layer.is_refused) {
        layer.gpu = ggml_backend_get_device(backend);
        try {
            const char * kernel = may_use_plain_kernel(backend, attention) ? nullptr : cuda_tensor_kernel;
            if (!layer.verdict) {
                layer.verdict = verdict_of(graph, attention, paged, device, kernel);
            }
            if (is_for_our_kernel(graph, *paged.tables_of(attention.k->view_src), *layer.verdict)) {
                return add_op(graph, attention, paged, backend, device, kernel);
            }
            paged.record_paged(attention.layer, cuda_tensor_kernel);
            return leave_batch_to_stock(graph, attention, layer);
        } catch (const Error & error) {
            layer.is_refused = error.status() == GGML_PAGED_UNSUPPORTED;
            reason = error.what();
        }
    }
    record_stock_on_gpu(graph, attention, layer);
    return leave_to_stock(graph, attention, paged, reason);
}

ggml_tensor * attend(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged) {
    if (const char * reason = why_stock(graph, attention, paged)) {
        return leave_to_stock(graph, attention, paged, reason);
    }
    if (ggml_is_empty(attention.q)) { // The layer is computed only for outputs, and this batch has none.
        return ggml_view_2d(graph.ctx0, attention.q, attention.v->ne[0] * attention.q->ne[1], 0, attention.q->nb[2], 0);
    }
    ggml_backend_buffer_type_t memory = ggml_backend_buffer_get_type(attention.k->view_src->buffer);
    if (memory == lazy_buffer_type() || memory == ggml_backend_cpu_buffer_type()) {
        return attend_on_cpu(graph, attention, paged);
    }
    return attend_on_gpu(graph, attention, paged, backend_for_buffer_type(graph, stock_buffer_type(memory)));
}

} // namespace

ggml_tensor * hooks::build_attention(const llm_graph_context & graph, const Attention & attention) {
    PagedContext * paged = graph.cparams.paged.get();
    if (paged == nullptr) {
        return nullptr;
    }
    ggml_tensor * result = attend(graph, attention, *paged);
    // Under sparse/streams.cpp the mask has a part for each sequence, but a dense layer's keys are a single stream.
    if (result == nullptr && paged->has_pools() && !graph.cparams.kv_unified) {
        attention.mask = ggml_reshape_2d(graph.ctx0, attention.mask, attention.mask->ne[0], ggml_nrows(attention.mask));
    }
    return result;
}

} // namespace ggml_paged
