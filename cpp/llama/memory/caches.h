// What we need to know of llama.cpp's kinds of memory.
#pragma once

#include <llama-kv-cache.h>

#include <vector>

namespace ggml_paged {

// Which earlier positions the layers of one cache see.
struct Window {
    uint32_t size;
    llama_swa_type type;

    bool slides() const { return type != LLAMA_SWA_TYPE_NONE; }

    // Whether no token after `last` sees `position`. The last itself stays, because it marks where its sequence ends.
    bool has_passed(int32_t position, int32_t last) const {
        return position < last && llama_hparams::is_masked_swa(size, type, position, last + 1);
    }
};

// The memory's KV caches, the one without a window first. None if they are of a kind that must keep stock's placement.
std::vector<llama_kv_cache *> caches_of(llama_memory_i & memory);

} // namespace ggml_paged

// A friend of the cache, which alone knows these: the model's hyperparameters may say otherwise.
struct ggml_paged_cache_access {
    static ggml_paged::Window window(const llama_kv_cache & cache) { return {cache.n_swa, cache.swa_type}; }
    static llama_kv_cells & cells(const llama_kv_cache & cache) { return cache.v_cells[0]; }
    static bool borrows_cells(const llama_kv_cache & cache) { return cache.other != nullptr; }
    static bool transposes_v(const llama_kv_cache & cache) { return cache.v_trans; }
    static const auto & layers(const llama_kv_cache & cache) { return cache.layers; }
};
