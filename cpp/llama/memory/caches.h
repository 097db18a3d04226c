// Finds the KV caches inside llama.cpp's kinds of memory, and reads their private fields.
#pragma once

#include <llama-kv-cache.h>

#include <algorithm>
#include <vector>

class llama_memory_recurrent;

namespace ggml_paged {

// The sliding or chunked attention window of the layers of one KV cache.
struct Window {
    uint32_t size;
    llama_swa_type type;

    bool slides() const { return type != LLAMA_SWA_TYPE_NONE; }

    // True if `position` has left the window, so that no token after `last` attends to it. `last` itself never expires,
    // because it marks where its sequence ends.
    bool has_expired(int32_t position, int32_t last) const {
        return position < last && llama_hparams::is_masked_swa(size, type, position, last + 1);
    }

    // Returns the first position that the token at `next` attends to, or the position before `next` if that is earlier.
    int32_t first_needed(int32_t next) const {
        int32_t first = std::max(0, next - static_cast<int32_t>(size));
        while (has_expired(first, next - 1)) {
            ++first;
        }
        return first;
    }
};

// Returns the memory's KV caches, with the full-attention cache first, and without an indexer's. Returns none if the
// memory is of a kind that must keep stock's placement.
std::vector<llama_kv_cache *> caches_of(llama_memory_i & memory);

// Returns the recurrent part of a memory of one of those kinds, or a recurrent memory itself. Otherwise returns null.
llama_memory_recurrent * recurrent_memory_of(llama_memory_i & memory);

} // namespace ggml_paged

// The patcher makes this struct a friend of llama_kv_cache and llama_kv_cells. The window is read from the cache: the
// model's hyperparameters may say otherwise.
struct ggml_paged_cache_access {
    static ggml_paged::Window window(const llama_kv_cache & cache) { return {cache.n_swa, cache.swa_type}; }
    static llama_kv_cells & cells(const llama_kv_cache & cache) { return cache.v_cells[0]; }
    static bool borrows_cells(const llama_kv_cache & cache) { return cache.other != nullptr; }
    static bool transposes_v(const llama_kv_cache & cache) { return cache.v_trans; }
    static const auto & layers(const llama_kv_cache & cache) { return cache.layers; }
    static auto & layers(llama_kv_cache & cache) { return cache.layers; }

    static ggml_cgraph * shift_graph(const llama_kv_cache & cache, llm_graph_result * result, llama_context & context) {
        return cache.build_graph_shift(result, &context);
    }

    // These record that the keys of some cells, or of all, have been rotated to their positions.
    static void clear_shifts(llama_kv_cells & cells, int32_t first, int32_t count) {
        std::fill_n(cells.shift.begin() + first, count, 0);
    }

    static void reset_shifts(llama_kv_cache & cache) {
        for (llama_kv_cells & cells : cache.v_cells) {
            cells.reset_shift();
        }
    }
};
