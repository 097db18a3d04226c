// Copies a sequence's recurrent state, where llama.cpp's seq_cp would share it.
#pragma once

#include "cpp/llama/memory/snapshot_io.h"

#include <llama-memory-recurrent.h>

namespace ggml_paged {

// Gives `to` a cell of its own with the state of `from`, which may be the same sequence. Throws on failure.
inline void copy_state(llama_memory_recurrent & memory, int32_t from, int32_t to) {
    const std::string bytes = written_by([&](SnapshotWriter & out) { memory.state_write(out, from); });
    SnapshotReader in(bytes);
    memory.state_read(in, to);
}

} // namespace ggml_paged
