// Helps to reuse the sliding-window or recurrent state of a sequence: says from which positions decoding can resume,
// and copies a recurrent state.
#pragma once

#include "ggml_paged/common.h"

#include <llama.h>

namespace ggml_paged {

// True if a state whose llama_memory_seq_pos_min is `first` has everything that the token at position `next` needs.
GGML_PAGED_API bool can_resume(const llama_model & model, llama_pos first, llama_pos next);

// Completes llama_memory_seq_cp for a recurrent state; call it right after that function. llama.cpp rolls a recurrent
// state back past rejected draft tokens only when the state's own sequence next decodes, so a plain copy would still
// include those tokens. Throws if the state cannot be copied.
GGML_PAGED_API void copy_recurrent_state(llama_context & context, llama_seq_id from, llama_seq_id to);

} // namespace ggml_paged
