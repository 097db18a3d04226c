// The hook of llama-kv-cache-msa.cpp that loads a state which a split cache saved. False leaves the state to stock.
#pragma once

#include <llama-kv-cache-msa.h>

namespace ggml_paged::hooks {
bool restore_stream(llama_kv_cache_msa & memory, llama_io_read_i & in, int32_t sequence, uint32_t flags);
} // namespace ggml_paged::hooks
