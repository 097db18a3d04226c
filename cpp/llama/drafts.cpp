#include "cpp/llama/drafts.h"

#include "cpp/common/error.h"
#include "cpp/fused/fused_ops.h"
#include "cpp/llama/graph/offload.h"
#include "cpp/llama/memory/caches.h"
#include "cpp/llama/memory/llama_state.h"
#include "cpp/llama/paged_context.h"
#include "cpp/matmul/dispatch.h"
#include "cpp/versions/library.h"

#include <llama-context.h>
#include <llama-memory-recurrent.h>
#include <llama-model.h>

namespace ggml_paged {
namespace {

int64_t state_floats_of(const llama_memory_recurrent & memory) {
    int64_t floats = 0;
    for (size_t layer = 0; layer < memory.r_l.size(); ++layer) {
        for (const ggml_tensor * tensor : std::initializer_list<const ggml_tensor *>{
                 memory.r_l[layer], memory.s_l[layer], by_version::ngram_state(memory, layer, by_version::best)}) {
            floats += tensor != nullptr ? tensor->ne[0] : 0;
        }
    }
    return floats;
}

// Two cores compute a token of a 4-bit model in a quarter of the time that they take to read its weights, or with VNNI
// in a tenth. The wider types take longer for both. The figures for ggml's matmul and for a GPU are guesses.
double cost_of_a_token(const llama_context & context) {
    const std::string_view kernel = PagedContext::of(context)->matmul().kernel_name();
    if (!uses_only_the_cpu(context)) {
        return 0.03;
    }
    return kernel == "stock" ? 0.5 : kernel.find("vnni") != std::string_view::npos ? 0.1 : 0.25;
}

// The weights that one token reads.
struct WeightsRead {
    double used_experts = 1; // The token picks this share of the experts.
    double expert_bytes = 0;
    double bytes = 0; // This includes the experts.
};

// A token reads a single row of the embeddings, unless they are also the output layer.
WeightsRead weights_read_of(const llama_model & model) {
    WeightsRead read;
    if (const double used = by_version::experts_used(model.hparams, by_version::best);
        used > 0 && model.hparams.n_expert > 0) {
        read.used_experts = used / model.hparams.n_expert;
    }
    for (const auto & [name, tensor] : model.tensors_by_name) {
        if (name.find("_exps") != std::string::npos) {
            read.expert_bytes += read.used_experts * static_cast<double>(ggml_nbytes(tensor));
        } else if (tensor != model.tok_embd || tensor == model.output) {
            read.bytes += static_cast<double>(ggml_nbytes(tensor));
        }
    }
    read.bytes += read.expert_bytes;
    return read;
}

void replay_drafts(llama_context & context, int32_t count) {
    FusedOps & ops = PagedContext::of(context)->fused_ops();
    context.synchronize();
    ops.journal.accept(count, *ops.delta_net.kernels, llama_n_threads(&context));
}

} // namespace

const char * why_no_drafts(llama_context & context) {
    if (const char * reason = why_opaque({&context})) {
        return reason;
    }
    const llama_memory_recurrent * recurrent = recurrent_memory_of(*context.get_memory());
    const int64_t fused_floats = PagedContext::of(context)->fused_ops().journal.state_floats();
    if (recurrent != nullptr && (recurrent->n_rs_seq > 0 || fused_floats != state_floats_of(*recurrent))) {
        return "our fused ops do not compute all of this model's recurrent state";
    }
    return nullptr;
}

bool uses_only_the_cpu(const llama_context & context) {
    ggml_backend_dev_t first = ggml_backend_get_device(ggml_backend_sched_get_backend(context.get_sched(), 0));
    return !is_gpu(first); // llama.cpp puts any GPU's back end first.
}

// A sliding window's pool has room for one micro-batch beside the keys that a rejected draft brings back. With a
// recurrent state or a split cache, llama.cpp would compute sequences of unequal lengths in several micro-batches.
DraftSupport draft_support_of(const llama_context & context) {
    DraftSupport support;
    const WeightsRead read = weights_read_of(context.get_model());
    support.cost = {cost_of_a_token(context), read.used_experts, read.expert_bytes / read.bytes};
    support.step_tokens = static_cast<int32_t>(context.n_ubatch());
    support.needs_own_step = recurrent_memory_of(*context.get_memory()) != nullptr || !context.get_cparams().kv_unified;
    const llama_vocab * vocabulary = llama_model_get_vocab(&context.get_model());
    for (int32_t token = 0; token < llama_vocab_n_tokens(vocabulary); ++token) {
        if (llama_vocab_is_eog(vocabulary, token)) {
            support.end_tokens.push_back(token);
        }
    }
    return support;
}

// MTP's context has the model itself, of which it reads one layer and the output.
double cost_of_drafting(const llama_context & context, const llama_context & draft) {
    const llama_model & model = context.get_model();
    const double bytes = weights_read_of(model).bytes;
    if (&draft.get_model() != &model) {
        return weights_read_of(draft.get_model()).bytes / bytes;
    }
    const double output = model.output != nullptr ? static_cast<double>(ggml_nbytes(model.output)) / bytes : 0;
    return output + (1 - output) / static_cast<double>(model.layers.size());
}

void expect_drafts(const llama_context & context, int32_t drafts) {
    if (recurrent_memory_of(*context.get_memory()) != nullptr) {
        PagedContext::of(context)->fused_ops().journal.expect(drafts);
    }
}

// llama.cpp believes that the state has seen every draft, so the cell's position is moved back.
void accept_drafts(llama_context & context, int32_t sequence, int32_t accepted) {
    llama_memory_recurrent * recurrent = recurrent_memory_of(*context.get_memory());
    if (recurrent == nullptr) {
        return;
    }
    const DraftJournal & journal = PagedContext::of(context)->fused_ops().journal;
    if (!journal.is_complete()) {
        fail(GGML_PAGED_INTERNAL, "the recurrent layers did not keep the inputs of ", journal.expected(), " drafts");
    }
    recurrent->cells[recurrent->cells[sequence].tail].pos -= journal.expected() - accepted;
    replay_drafts(context, accepted);
}

void keep_unchecked_drafts(llama_context & context) {
    DraftJournal & journal = PagedContext::of(context)->fused_ops().journal;
    if (journal.is_complete()) {
        replay_drafts(context, journal.expected());
    }
    journal.expect(0);
}

} // namespace ggml_paged
