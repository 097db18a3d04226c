#include "cpp/llama/memory/resume.h"

#include "cpp/common/error.h"

#include <llama-model.h>

#include <vector>

namespace ggml_paged {

bool can_resume(const llama_model & model, llama_pos first, llama_pos next) {
    if (llama_model_is_recurrent(&model) || llama_model_is_hybrid(&model) || llama_model_n_swa(&model) == 0) {
        return first < next; // With a recurrent state, `first` is the last token that it has seen.
    }
    return first <= 0 || llama_hparams::is_masked_swa(model.hparams.n_swa, model.hparams.swa_type, first - 1, next);
}

void copy_recurrent_state(llama_context & context, llama_seq_id from, llama_seq_id to) {
    if (llama_n_rs_seq(&context) == 0) {
        return;
    }
    constexpr llama_state_seq_flags flags = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
    std::vector<uint8_t> state(llama_state_seq_get_size_ext(&context, from, flags));
    if (llama_state_seq_get_data_ext(&context, state.data(), state.size(), from, flags) != state.size() ||
        llama_state_seq_set_data_ext(&context, state.data(), state.size(), to, flags) != state.size()) {
        llama_memory_seq_rm(llama_get_memory(&context), to, -1, -1);
        fail(GGML_PAGED_INTERNAL, "the recurrent state of slot ", from, " could not be copied to slot ", to);
    }
}

} // namespace ggml_paged
