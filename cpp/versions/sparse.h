// Takes apart those of llama.cpp's sparse-attention memories that this tree has.
#pragma once

#include "cpp/versions/choice.h"

#include <llama-kv-cache.h>
#if __has_include(<llama-kv-cache-dsa.h>)
#include <llama-kv-cache-dsa.h>
#endif
#if __has_include(<llama-kv-cache-dsa-iswa.h>)
#include <llama-kv-cache-dsa-iswa.h>
#endif
#if __has_include(<llama-kv-cache-msa.h>)
#include <llama-kv-cache-msa.h>
#endif
#if __has_include(<llama-memory-hybrid-idx.h>)
#include <llama-memory-hybrid-idx.h>
#endif

#include <typeinfo>

class llama_memory_recurrent;

namespace ggml_paged::by_version {

#if __has_include(<llama-kv-cache-msa.h>)
constexpr bool has_msa_cache = true;
#else
constexpr bool has_msa_cache = false;
#endif

// Casts only if the memory has exactly this type. A subclass may keep a further cache whose cells must mirror those of
// the first, which our placement would break.
template <typename Memory>
Memory * as(llama_memory_i & memory) {
    return typeid(memory) == typeid(Memory) ? static_cast<Memory *>(&memory) : nullptr;
}

// A pointer is null if the memory has no such part.
struct SparseMemory {
    llama_kv_cache * attention = nullptr;
    llama_kv_cache * indexer = nullptr;
    llama_kv_cache * window = nullptr;
    llama_memory_recurrent * recurrent = nullptr;

    // For each sequence, this is the position from which the next batch computes the indexer's pooled keys again.
    llama_pos * stale_from = nullptr;
};

template <typename Hybrid>
auto parts_of_hybrid(Hybrid & hybrid, Preferred) -> decltype(hybrid.get_kpool_by_order(), SparseMemory()) {
    return {hybrid.get_mem_attn(), hybrid.get_mem_idx(), nullptr, hybrid.get_mem_recr(),
            const_cast<llama_pos *>(hybrid.mem_idx_stale_get().data())};
}

// Older trees have other rules for the pooled keys of shared cells, and keep stock's placement.
template <typename Hybrid>
SparseMemory parts_of_hybrid(Hybrid &, Fallback) {
    return {};
}

// Returns no part for any other kind of memory.
inline SparseMemory sparse_parts_of([[maybe_unused]] llama_memory_i & memory) {
#if __has_include(<llama-kv-cache-dsa.h>)
    if (auto * dsa = as<llama_kv_cache_dsa>(memory)) {
        return {dsa->get_mla(), dsa->get_lid()};
    }
#endif
#if __has_include(<llama-kv-cache-dsa-iswa.h>)
    if (auto * windowed = as<llama_kv_cache_dsa_iswa>(memory)) {
        return {windowed->get_dsa()->get_mla(), windowed->get_dsa()->get_lid(), windowed->get_swa()};
    }
#endif
#if __has_include(<llama-kv-cache-msa.h>)
    if (auto * msa = as<llama_kv_cache_msa>(memory)) {
        return {msa->get_base(), msa->get_idx()};
    }
#endif
#if __has_include(<llama-memory-hybrid-idx.h>)
    if (auto * hybrid = as<llama_memory_hybrid_idx>(memory)) {
        return parts_of_hybrid(*hybrid, best);
    }
#endif
    return {};
}

} // namespace ggml_paged::by_version
