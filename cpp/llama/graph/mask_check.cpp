#include "cpp/llama/graph/mask_check.h"

#include "cpp/llama/graph/inputs.h"
#include "cpp/llama/paged_context.h"

#include <llama-context.h>
#include <llama-impl.h>
#include <llama-memory-recurrent.h>
#include <llama-model.h>

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr const char * own_mask = "the model fills the mask in its own way";

// Stock stores its mask in f16, which rounds ALiBi's larger distances.
bool is_equal_in_half_precision(float a, float b) {
    return a == b || ggml_fp32_to_fp16(a) == ggml_fp32_to_fp16(b);
}

bool mask_agrees(const ggml_tensor & mask, const PlanInput & plan, bool has_alibi) {
    const bool is_half = mask.type == GGML_TYPE_F16;
    if (mask.buffer == nullptr || !ggml_backend_buffer_is_host(mask.buffer) || mask.ne[1] < plan.queries() ||
        ggml_nrows(&mask) != mask.ne[1] || (!is_half && mask.type != GGML_TYPE_F32)) {
        return false;
    }
    std::vector<float> planned(mask.ne[0]);
    std::vector<float> converted(mask.ne[0]);
    for (int32_t query = 0; query < plan.queries(); ++query) {
        const void * row = static_cast<const char *>(mask.data) + query * mask.nb[1];
        if (is_half) {
            ggml_fp16_to_fp32_row(static_cast<const ggml_fp16_t *>(row), converted.data(), mask.ne[0]);
            row = converted.data();
        }
        if (!plan.write_mask_row(query, has_alibi, planned) ||
            !std::equal(planned.begin(), planned.end(), static_cast<const float *>(row), is_equal_in_half_precision)) {
            return false;
        }
    }
    return true;
}

bool rebuild(llama_context & context, llm_graph_result & graph, const llm_graph_params & params) {
    graph.reset();
    ggml_backend_sched_reset(context.get_sched());
    ggml_cgraph * built = context.get_model().build_graph(params);
    if (built == nullptr || !ggml_backend_sched_alloc_graph(context.get_sched(), built)) {
        LLAMA_LOG_ERROR("ggml-paged: there is too little memory for a graph with stock attention\n");
        graph.reset();
        return false;
    }
    graph.set_inputs(&params.ubatch);
    return true;
}

} // namespace

MaskCheck::MaskCheck(const llama_context & context) : recurrent_(recurrent_memory_of(*context.get_memory())) {
    save_rollbacks();
}

// llama.cpp allocates and fills a mask only if it is in the graph.
void MaskCheck::add(const llm_graph_context & graph, ggml_tensor * mask, const PlanInput & plan) {
    ggml_build_forward_expand(graph.gf, mask);
    masks_.emplace(mask, &plan);
    has_alibi_ = graph.hparams.use_alibi;
}

bool MaskCheck::agrees() const {
    return std::all_of(masks_.begin(), masks_.end(),
                       [&](const auto & entry) { return mask_agrees(*entry.first, *entry.second, has_alibi_); });
}

bool MaskCheck::can_reuse(const llm_graph_params & /*graph*/) {
    save_rollbacks();
    return true;
}

void MaskCheck::save_rollbacks() {
    if (recurrent_ != nullptr) {
        rollbacks_ = recurrent_->rs_idx;
    }
}

void MaskCheck::restore_rollbacks() const {
    if (recurrent_ != nullptr) {
        recurrent_->rs_idx = rollbacks_;
    }
}

bool hooks::check_masks(llama_context & context, llm_graph_result & graph, const llm_graph_params & params) {
    PagedContext * paged = context.get_cparams().paged.get();
    const auto any = [](const MaskCheck &) { return true; };
    const MaskCheck * check = paged != nullptr && paged->checks_masks() ? find_input<MaskCheck>(graph, any) : nullptr;
    if (check == nullptr || check->agrees()) {
        return true;
    }
    if (paged->is_exact()) {
        LLAMA_LOG_ERROR("ggml-paged: exact mode is refused: %s, so the op cannot compute its attention\n", own_mask);
        return false;
    }
    paged->keep_stock_attention(own_mask);
    check->restore_rollbacks();
    if (!rebuild(context, graph, params)) {
        return false;
    }
    LLAMA_LOG_WARN("ggml-paged: from now on, %s\n", paged->describe().c_str());
    return true;
}

} // namespace ggml_paged
