#include "cpp/llama/memory/resume.h"

#include <llama-model.h>

namespace ggml_paged {

bool can_resume(const llama_model & model, llama_pos first, llama_pos next) {
    if (llama_model_is_recurrent(&model) || llama_model_is_hybrid(&model) || llama_model_n_swa(&model) == 0) {
        return first < next; // With a recurrent state, `first` is the last token that it has seen.
    }
    return first <= 0 || llama_hparams::is_masked_swa(model.hparams.n_swa, model.hparams.swa_type, first - 1, next);
}

} // namespace ggml_paged
