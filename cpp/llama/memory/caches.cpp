#include "cpp/llama/memory/caches.h"

#include "cpp/versions/sparse.h"

#include <llama-kv-cache-iswa.h>
#include <llama-memory-hybrid-iswa.h>
#include <llama-memory-hybrid.h>

namespace ggml_paged {

using by_version::as;

std::vector<llama_kv_cache *> caches_of(llama_memory_i & memory) {
    if (auto * plain = as<llama_kv_cache>(memory)) {
        return {plain};
    }
    if (auto * windowed = as<llama_kv_cache_iswa>(memory)) {
        return {windowed->get_base(), windowed->get_swa()};
    }
    if (auto * hybrid = as<llama_memory_hybrid>(memory)) {
        return {hybrid->get_mem_attn()};
    }
    if (auto * hybrid = as<llama_memory_hybrid_iswa>(memory)) {
        return {hybrid->get_mem_attn()->get_base(), hybrid->get_mem_attn()->get_swa()};
    }
    const by_version::SparseMemory sparse = by_version::sparse_parts_of(memory);
    if (sparse.window != nullptr) {
        return {sparse.attention, sparse.window};
    }
    return sparse.attention != nullptr ? std::vector{sparse.attention} : std::vector<llama_kv_cache *>();
}

llama_memory_recurrent * recurrent_memory_of(llama_memory_i & memory) {
    if (auto * hybrid = as<llama_memory_hybrid>(memory)) {
        return hybrid->get_mem_recr();
    }
    if (auto * hybrid = as<llama_memory_hybrid_iswa>(memory)) {
        return hybrid->get_mem_recr();
    }
    if (llama_memory_recurrent * recurrent = by_version::sparse_parts_of(memory).recurrent) {
        return recurrent;
    }
    return as<llama_memory_recurrent>(memory);
}

} // namespace ggml_paged
