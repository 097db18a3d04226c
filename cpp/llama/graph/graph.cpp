// The hooks that put the op in a graph, and that finish it.
#include "cpp/attention/tensor_rows.h"
#include "cpp/common/error.h"
#include "cpp/llama/exact/exact_graphs.h"
#include "cpp/llama/graph/plan_input.h"
#include "cpp/llama/graph/slopes_input.h"
#include "cpp/llama/memory/lazy_memory.h"
#include "cpp/llama/paged_context.h"

#include <ggml-paged-hooks.h>
#include <llama-cparams.h>
#include <llama-graph.h>
#include <llama-hparams.h>

#include <cstring>

namespace ggml_paged {
namespace {

// The graph's input of that type that `serves`, made from `arguments` if there is none yet.
template <typename Input, typename Serves, typename... Arguments>
const Input & input_for(const llm_graph_context & graph, const Serves & serves, const Arguments &... arguments) {
    for (const llm_graph_input_ptr & input : graph.res->inputs) {
        if (const auto * known = dynamic_cast<const Input *>(input.get()); known != nullptr && serves(*known)) {
            return *known;
        }
    }
    return static_cast<const Input &>(*graph.res->add_input(std::make_unique<Input>(arguments...)));
}

const PlanInput & plan_for(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged,
                           const CellTables & tables, int32_t cuda_device) {
    ggml_paged_plan_params params;
    ggml_paged_plan_defaults(&params, sizeof(params));
    params.queries = static_cast<int32_t>(attention.q->ne[2]);
    params.slots = tables.pool().cells();
    params.heads = static_cast<int32_t>(attention.q->ne[1]);
    params.kv_heads = static_cast<int32_t>(attention.k->ne[1]);
    params.k_dim = static_cast<int32_t>(attention.k->ne[0]);
    params.v_dim = static_cast<int32_t>(attention.v->ne[0]);
    params.causal = graph.cparams.causal_attn;
    params.window = tables.sight().type == LLAMA_SWA_TYPE_STANDARD ? static_cast<int32_t>(tables.sight().size) : 0;
    params.chunk = tables.sight().type == LLAMA_SWA_TYPE_CHUNKED ? tables.sight().size : 0;
    params.threads = threads_for(graph.cparams, graph.ubatch);
    params.run_counter = paged.op_counter();
    params.cuda_device = cuda_device;
    params.exact = paged.is_exact();
    const auto serves = [&](const PlanInput & known) { return known.serves(tables, params); };
    return input_for<PlanInput>(graph, serves, graph, tables, params);
}

ggml_tensor * slopes_for(const llm_graph_context & graph, int64_t heads) {
    const auto serves = [&](const SlopesInput & known) { return known.tensor()->ne[0] == heads; };
    return input_for<SlopesInput>(graph, serves, graph.ctx0, heads, graph.hparams.f_max_alibi_bias).tensor();
}

// llama.cpp's view ends near the last cell in use. Over the whole pool, the graph outlives any growth of the sequences.
ggml_tensor * whole_pool(ggml_context * ctx, const ggml_tensor & view, const Pool & pool) {
    return ggml_view_3d(ctx, view.view_src, view.ne[0], view.ne[1], pool.cells(), view.nb[1], view.nb[2],
                        view.view_offs);
}

// The op stands in for one thing: the mask that the cache itself fills, unedited.
bool is_plain_mask(const ggml_tensor * mask) {
    return mask != nullptr && mask->op == GGML_OP_NONE && std::strcmp(mask->name, "attn_inp_kq_mask") == 0;
}

// A model may make its own mask from the plain one on the host, where the graph cannot see the need. The plain one is
// allocated and filled only if it is in the graph, which no paged layer puts it in.
void keep_plain_masks(const llm_graph_context & graph) {
    for (ggml_tensor * t = ggml_get_first_tensor(graph.ctx0); t != nullptr; t = ggml_get_next_tensor(graph.ctx0, t)) {
        if (is_plain_mask(t)) {
            ggml_build_forward_expand(graph.gf, t);
        }
    }
}

const char * why_stock(const llm_graph_context & graph, const hooks::Attention & attention,
                       const PagedContext & paged) {
    const CellTables * tables = paged.tables_of(attention.k->view_src);
    if (tables == nullptr || attention.v->view_src == nullptr) {
        return "keys outside the KV cache";
    }
    const llama_hparams & hparams = graph.hparams;
    const Window & window = tables->sight();
    const bool is_chunked = window.type == LLAMA_SWA_TYPE_CHUNKED;
    const std::pair<bool, const char *> obstacles[] = {
        {paged.keeps_stock_attention(), "GGML_PAGED_KERNEL is stock"},
        {window.slides() && (window.size == 0 || (window.type != LLAMA_SWA_TYPE_STANDARD && !is_chunked)),
         "this kind of window"},
        {!graph.cparams.causal_attn && (is_chunked || hparams.non_causal_type != LLAMA_NON_CAUSAL_TYPE_ALL),
         "this kind of non-causal attention"},
        // Both measure distances, which the ranks of an image's tokens would change.
        {hparams.n_pos_per_embd() > 1 && (window.slides() || hparams.use_alibi), "M-RoPE with a window or ALiBi"},
        {attention.bias != nullptr, "attention bias"},
        {attention.v->nb[1] > attention.v->nb[2], "this architecture has no flash attention"},
        {!is_plain_mask(attention.mask) || attention.q->ne[2] != graph.n_tokens, "the model edits the mask"},
        {converter_of(attention.k->type) == nullptr || converter_of(attention.v->type) == nullptr, "this KV type"},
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

// `backend` holds the layer's cache.
ggml_tensor * add_op(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged,
                     ggml_backend_t backend, int32_t cuda_device) {
    const CellTables & tables = *paged.tables_of(attention.k->view_src);
    const PlanInput & input = plan_for(graph, attention, paged, tables, cuda_device);
    ggml_paged_attention_params params;
    ggml_paged_attention_defaults(&params, sizeof(params));
    params.scale = attention.scale;
    params.softcap = graph.hparams.attn_soft_cap ? graph.hparams.f_attn_logit_softcapping : 0;
    params.alibi_slopes = graph.hparams.use_alibi ? slopes_for(graph, attention.q->ne[1]) : nullptr;
    params.sinks = attention.sinks;
    params.cuda_tables = input.cuda_tables();
    ggml_tensor * k = whole_pool(graph.ctx0, *attention.k, tables.pool());
    ggml_tensor * v = whole_pool(graph.ctx0, *attention.v, tables.pool());
    ggml_tensor * output = ggml_paged_attention(graph.ctx0, attention.q, k, v, input.plan(), &params);
    if (output == nullptr) {
        fail(GGML_PAGED_UNSUPPORTED, ggml_paged_last_error());
    }
    ggml_tensor * node = output->view_src != nullptr ? output->view_src : output;
    if (!ggml_backend_supports_op(backend, node)) {
        fail(GGML_PAGED_UNSUPPORTED, "this ggml-cuda was built without our hooks");
    }
    paged.record_paged(attention.layer, ggml_paged_plan_kernel(input.plan()));

    // Beside the cache, or the scheduler might copy the cache to the node.
    ggml_backend_sched_set_tensor_backend(graph.sched, node, backend);
    if (attention.v_mla != nullptr) {
        output = expand_values(graph.ctx0, attention.v_mla, output);
    }
    ggml_tensor * result = ggml_reshape_2d(graph.ctx0, output, output->ne[0] * output->ne[1], output->ne[2]);
    ggml_build_forward_expand(graph.gf, result);
    return result;
}

// Only for a back end's own plain memory: a cache that is split by heads has a buffer type of another kind.
ggml_backend_t backend_that_holds(const llm_graph_context & graph, ggml_backend_buffer_type_t memory) {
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
    if (paged.stats().paged_layers > 0 && !is_plain_mask(attention.mask)) {
        keep_plain_masks(graph);
    }
    return nullptr;
}

} // namespace

void hooks::finish_graph(const llm_graph_context & graph) {
    if (PagedContext * paged = graph.cparams.paged.get(); paged != nullptr && paged->is_exact()) {
        paged->exact_graphs().hold(graph);
    }
}

ggml_tensor * hooks::build_attention(const llm_graph_context & graph, const Attention & attention) {
    PagedContext * paged = graph.cparams.paged.get();
    if (paged == nullptr) {
        return nullptr;
    }
    if (const char * reason = why_stock(graph, attention, *paged)) {
        return leave_to_stock(graph, attention, *paged, reason);
    }
    ggml_backend_buffer_type_t memory = ggml_backend_buffer_get_type(attention.k->view_src->buffer);
    if (memory == lazy_buffer_type() || memory == ggml_backend_cpu_buffer_type()) {
        return add_op(graph, attention, *paged, graph.backend_cpu, -1);
    }
    ggml_backend_t backend = backend_that_holds(graph, memory);
    if (backend == nullptr) {
        return leave_to_stock(graph, attention, *paged, "no kernel for this device");
    }
    const PagedContext::Card & card = paged->card_of(ggml_backend_get_device(backend));
    if (card.device < 0) {
        return leave_to_stock(graph, attention, *paged, "no kernel for this device: " + card.why_not);
    }
    // What the card cannot do stays there, on stock attention.
    try {
        return add_op(graph, attention, *paged, backend, card.device);
    } catch (const Error & error) {
        return leave_to_stock(graph, attention, *paged, error.what());
    }
}

} // namespace ggml_paged
