#include "cpp/llama/memory/caches.h"

#include <llama-kv-cache-iswa.h>
#include <llama-memory-hybrid-iswa.h>
#include <llama-memory-hybrid.h>

#include <typeinfo>

namespace ggml_paged {
namespace {

// Casts only if the memory has exactly this type. A subclass may keep a second cache whose cells must mirror those of
// the first, which our placement would break.
template <typename Memory>
Memory * as(llama_memory_i & memory) {
    return typeid(memory) == typeid(Memory) ? static_cast<Memory *>(&memory) : nullptr;
}

} // namespace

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
    return {};
}

llama_memory_recurrent * recurrent_memory_of(llama_memory_i & memory) {
    if (auto * hybrid = as<llama_memory_hybrid>(memory)) {
        return hybrid->get_mem_recr();
    }
    if (auto * hybrid = as<llama_memory_hybrid_iswa>(memory)) {
        return hybrid->get_mem_recr();
    }
    return as<llama_memory_recurrent>(memory);
}

} // namespace ggml_paged
