// Says from which positions one of llama.cpp's saved states lets decoding resume.
#pragma once

#include "ggml_paged/common.h"

#include <llama.h>

namespace ggml_paged {

// True if a state whose llama_memory_seq_pos_min is `first` has everything that the token at position `next` needs.
GGML_PAGED_API bool can_resume(const llama_model & model, llama_pos first, llama_pos next);

} // namespace ggml_paged
