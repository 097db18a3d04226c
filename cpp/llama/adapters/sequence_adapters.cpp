#include "cpp/llama/adapters/sequence_adapters.h"

#include "cpp/llama/paged_context.h"
#include "cpp/matmul/lora.h"

#include <llama-adapter.h>
#include <llama-context.h>
#include <llama-impl.h>

#include <algorithm>

namespace ggml_paged {
namespace {

// Even with no layer offloaded, a GPU takes the matmuls of large batches, unless exact mode keeps them on the CPU.
bool may_use_a_gpu(const llama_context & context) {
    for (int i = 0; i < ggml_backend_sched_get_n_backends(context.get_sched()); ++i) {
        ggml_backend_dev_t device = ggml_backend_get_device(ggml_backend_sched_get_backend(context.get_sched(), i));
        const enum ggml_backend_dev_type type = ggml_backend_dev_type(device);
        if (type != GGML_BACKEND_DEVICE_TYPE_CPU && type != GGML_BACKEND_DEVICE_TYPE_ACCEL) {
            return !PagedContext::of(context)->is_exact();
        }
    }
    return false;
}

} // namespace

bool try_set_sequence_adapters(llama_context & context, int32_t sequence, std::vector<ScaledAdapter> adapters) {
    PagedContext * paged = context.get_cparams().paged.get();
    if (paged == nullptr) {
        return false;
    }
    const auto can_apply = [&](const ScaledAdapter & one) {
        return paged->adapters().can_apply(context, *one.adapter);
    };
    if (!std::all_of(adapters.begin(), adapters.end(), can_apply)) {
        paged->adapters().set(sequence, {});
        return false;
    }
    paged->adapters().set(sequence, std::move(adapters));
    llama_set_adapters_lora(&context, nullptr, 0, nullptr);
    return true;
}

const std::vector<ScaledAdapter> & SequenceAdapters::of(int32_t sequence) const {
    static const std::vector<ScaledAdapter> none;
    return static_cast<size_t>(sequence) < by_sequence_.size() ? by_sequence_[sequence] : none;
}

void SequenceAdapters::set(int32_t sequence, std::vector<ScaledAdapter> adapters) {
    by_sequence_.resize(std::max<size_t>(by_sequence_.size(), sequence + 1));
    by_sequence_[sequence] = std::move(adapters);
}

bool SequenceAdapters::can_apply(const llama_context & context, const llama_adapter_lora & adapter) {
    if (const auto known = verdicts_.find(&adapter); known != verdicts_.end()) {
        return known->second;
    }
    const std::string reason = why_not_applied(context, adapter);
    if (!reason.empty()) {
        LLAMA_LOG_WARN("ggml-paged: requests with this adapter take turns with the others, because %s\n",
                       reason.c_str());
    }
    return verdicts_[&adapter] = reason.empty();
}

void SequenceAdapters::exclude(const char * weights) {
    if (excluded_.insert(weights).second) {
        verdicts_.clear();
    }
}

std::string SequenceAdapters::why_not_applied(const llama_context & context, const llama_adapter_lora & adapter) const {
    if (!adapter.alora_invocation_tokens.empty()) {
        return "it is an activated LoRA";
    }
    if (may_use_a_gpu(context)) {
        return "only the CPU mixes adapters in a batch";
    }
    for (const auto & [name, weights] : adapter.ab_map) {
        if (excluded_.count(name) > 0) {
            return "this model's " + name + " cannot have an adapter for each token";
        }
        if (!LoraMatmul::can_read(*weights.a) || !LoraMatmul::can_read(*weights.b)) {
            return "its " + name + " is not in f32, f16 or bf16 in host memory";
        }
    }
    return "";
}

} // namespace ggml_paged
