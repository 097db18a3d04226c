// Where a sequence's sliding-window or recurrent state is enough to go on from, and how to copy that state.
#pragma once

#include "ggml_paged/common.h"

#include <llama.h>

namespace ggml_paged {

// Whether a state whose llama_memory_seq_pos_min is `first` has all that the token at `next` needs.
GGML_PAGED_API bool can_resume(const llama_model & model, llama_pos first, llama_pos next);

// Call it after llama_memory_seq_cp. A recurrent state is rolled back past rejected drafts only when its own sequence
// next decodes, so a plain copy would still hold those drafts. Throws if the state cannot be copied.
GGML_PAGED_API void settle_copy(llama_context & context, llama_seq_id from, llama_seq_id to);

} // namespace ggml_paged
