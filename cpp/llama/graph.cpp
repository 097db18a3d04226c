// The hook that puts the op in a graph, and the graph input that plans each micro-batch for it.
#include "cpp/common/error.h"
#include "cpp/common/threads.h"
#include "cpp/llama/paged_context.h"
#include "ggml_paged/attention.h"

#include <ggml-paged-hooks.h>
#include <llama-batch.h>
#include <llama-cparams.h>
#include <llama-graph.h>
#include <llama-hparams.h>

#include <algorithm>
#include <cstring>
#include <tuple>

namespace ggml_paged {
namespace {

void check(ggml_paged_status status) {
    if (status != GGML_PAGED_OK) {
        fail(status, "ggml-paged: ", ggml_paged_last_error());
    }
}

int32_t threads_for(const llama_cparams & cparams, const llama_ubatch & ubatch) {
    const int32_t threads = ubatch.n_tokens > 1 ? cparams.n_threads_batch : cparams.n_threads;
    return threads > 0 ? std::min(threads, max_threads) : GGML_DEFAULT_N_THREADS;
}

// Serves all the layers of a graph that have the same shape.
class PlanInput : public llm_graph_input_i {
public:
    PlanInput(const Tables & tables, const ggml_paged_plan_params & params) : tables_(tables), params_(params) {
        ggml_paged_plan * plan = nullptr;
        check(ggml_paged_plan_create(&params, &plan));
        plan_.reset(plan);
    }

    ggml_paged_plan * plan() const { return plan_.get(); }

    bool serves(const ggml_paged_plan_params & other) const {
        const auto shape = [](const ggml_paged_plan_params & p) {
            return std::tie(p.heads, p.kv_heads, p.k_dim, p.v_dim);
        };
        return shape(params_) == shape(other);
    }

    bool can_reuse(const llm_graph_params & graph) override {
        return params_.threads == threads_for(graph.cparams, graph.ubatch);
    }

    // Like stock's mask, a token of several sequences attends as the first of them.
    void set_input(const llama_ubatch * ubatch) override {
        run_counts_.clear();
        runs_.clear();
        for (uint32_t i = 0; i < ubatch->n_seqs_unq; ++i) {
            const size_t earlier = runs_.size();
            tables_.runs(ubatch->seq_id_unq[i], runs_);
            run_counts_.push_back(static_cast<int32_t>(runs_.size() - earlier));
        }
        query_sequences_.clear();
        for (uint32_t i = 0; i < ubatch->n_tokens; ++i) {
            query_sequences_.push_back(ubatch->seq_idx[ubatch->seq_id[i][0]]);
        }
        check(ggml_paged_plan_set_runs(plan(), static_cast<int32_t>(run_counts_.size()), run_counts_.data(),
                                       runs_.data(), params_.queries, query_sequences_.data(), ubatch->pos));
    }

private:
    const Tables & tables_;
    ggml_paged_plan_params params_;
    std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)> plan_{nullptr, ggml_paged_plan_free};
    std::vector<int32_t> run_counts_;
    std::vector<ggml_paged_run> runs_;
    std::vector<int32_t> query_sequences_;
};

ggml_paged_plan * plan_for(const llm_graph_context & graph, const hooks::Attention & attention, PagedContext & paged) {
    ggml_paged_plan_params params;
    ggml_paged_plan_defaults(&params, sizeof(params));
    params.queries = static_cast<int32_t>(attention.q->ne[2]);
    params.slots = paged.tables()->pool().slots();
    params.heads = static_cast<int32_t>(attention.q->ne[1]);
    params.kv_heads = static_cast<int32_t>(attention.k->ne[1]);
    params.k_dim = static_cast<int32_t>(attention.k->ne[0]);
    params.v_dim = static_cast<int32_t>(attention.v->ne[0]);
    params.threads = threads_for(graph.cparams, graph.ubatch);
    params.run_counter = paged.op_counter();

    for (const llm_graph_input_ptr & input : graph.res->inputs) {
        if (const auto * known = dynamic_cast<const PlanInput *>(input.get()); known && known->serves(params)) {
            return known->plan();
        }
    }
    auto input = std::make_unique<PlanInput>(*paged.tables(), params);
    ggml_paged_plan * plan = input->plan();
    graph.res->add_input(std::move(input));
    return plan;
}

// llama.cpp's view ends near the last cell in use. Over the whole pool, the graph outlives any growth of the sequences.
ggml_tensor * whole_pool(ggml_context * ctx, const ggml_tensor & view, const PagedContext & paged) {
    return ggml_view_3d(ctx, view.view_src, view.ne[0], view.ne[1], paged.tables()->pool().slots(), view.nb[1],
                        view.nb[2], view.view_offs);
}

bool lies_on_cpu(const ggml_tensor & storage) {
    return ggml_backend_buffer_get_type(storage.buffer) == ggml_backend_cpu_buffer_type();
}

bool can_read(const ggml_tensor & rows) {
    return rows.type == GGML_TYPE_F32 || ggml_get_type_traits(rows.type)->to_float != nullptr;
}

// The op stands in for one thing: the causal mask that the cache itself fills, unedited.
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
    const llama_hparams & hparams = graph.hparams;
    const ggml_tensor * storage = attention.k->view_src;
    if (!paged.in_pool(storage) || attention.v->view_src == nullptr) {
        return hparams.is_swa(attention.layer) ? "sliding window" : "keys outside the KV cache";
    }
    const std::pair<bool, const char *> obstacles[] = {
        {!lies_on_cpu(*storage), "no kernel for this device"},
        {!graph.cparams.causal_attn, "not causal"},
        {hparams.n_pos_per_embd() > 1, "M-RoPE"},
        {hparams.use_alibi || hparams.f_max_alibi_bias > 0, "ALiBi"},
        {hparams.is_mla() || attention.v_mla != nullptr, "MLA"},
        {attention.bias != nullptr, "attention bias"},
        {attention.v->nb[1] > attention.v->nb[2], "this architecture has no flash attention"},
        {!is_plain_mask(attention.mask) || attention.q->ne[2] != graph.n_tokens, "the model edits the mask"},
        {!can_read(*attention.k) || !can_read(*attention.v), "this KV type"},
    };
    for (const auto & [applies, reason] : obstacles) {
        if (applies) {
            return reason;
        }
    }
    return nullptr;
}

} // namespace

ggml_tensor * hooks::build_attention(const llm_graph_context & graph, const Attention & attention) {
    PagedContext * paged = graph.cparams.paged.get();
    if (paged == nullptr) {
        return nullptr;
    }
    if (const char * reason = why_stock(graph, attention, *paged)) {
        paged->record_stock(attention.layer, reason);
        if (paged->stats().paged_layers > 0 && !is_plain_mask(attention.mask)) {
            keep_plain_masks(graph);
        }
        return nullptr;
    }

    ggml_paged_attention_params params;
    ggml_paged_attention_defaults(&params, sizeof(params));
    params.scale = attention.scale;
    params.softcap = graph.hparams.attn_soft_cap ? graph.hparams.f_attn_logit_softcapping : 0;
    params.sinks = attention.sinks;
    ggml_paged_plan * plan = plan_for(graph, attention, *paged);
    ggml_tensor * k = whole_pool(graph.ctx0, *attention.k, *paged);
    ggml_tensor * v = whole_pool(graph.ctx0, *attention.v, *paged);
    ggml_tensor * node = ggml_paged_attention(graph.ctx0, attention.q, k, v, plan, &params);
    if (node == nullptr) {
        fail(GGML_PAGED_UNSUPPORTED, "ggml-paged: layer ", attention.layer, ": ", ggml_paged_last_error());
    }
    paged->record_paged(attention.layer, ggml_paged_plan_kernel(plan));

    // Beside the cache, or the scheduler might copy the cache to the node.
    ggml_backend_sched_set_tensor_backend(graph.sched, node, graph.backend_cpu);
    ggml_tensor * result = ggml_reshape_2d(graph.ctx0, node, node->ne[0] * node->ne[1], node->ne[2]);
    ggml_build_forward_expand(graph.gf, result);
    return result;
}

} // namespace ggml_paged
