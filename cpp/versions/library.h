// Hides the differences between versions of libllama.
#pragma once

#include "cpp/versions/choice.h"

#include <ggml.h>

#include <algorithm>
#include <cstdint>
#include <string_view>

namespace ggml_paged::by_version {

// True if the model was loaded without its data, only to measure its memory use.
template <typename Model>
auto is_only_measured(const Model & model) -> decltype(model.no_alloc()) {
    return model.no_alloc();
}

template <typename Model>
auto is_only_measured(const Model & model) -> decltype(model.hparams.no_alloc) {
    return model.hparams.no_alloc;
}

// True if turning causal attention off applies to every layer, and leaves the sliding window as it is.
template <typename Hparams>
auto is_non_causal_everywhere(const Hparams & hparams, Preferred) -> decltype(hparams.non_causal_type, true) {
    return hparams.non_causal_type == decltype(hparams.non_causal_type)::LLAMA_NON_CAUSAL_TYPE_ALL;
}

template <typename Hparams>
bool is_non_causal_everywhere(const Hparams &, Fallback) {
    return true;
}

// Returns how many experts a token uses in a layer.
template <typename Hparams>
auto experts_used(const Hparams & hparams, Preferred) -> decltype(hparams.n_expert_used_max()) {
    return hparams.n_expert_used_max();
}

template <typename Hparams>
uint32_t experts_used(const Hparams & hparams, Fallback) {
    return hparams.n_expert_used;
}

// True while a new context builds trial graphs, to see which kinds of flash attention its devices have.
template <typename Cparams>
auto probes_attention(const Cparams & cparams, Preferred) -> decltype(cparams.auto_fkvr) {
    return cparams.auto_fa || cparams.auto_fkvr;
}

template <typename Cparams>
bool probes_attention(const Cparams & cparams, Fallback) {
    return cparams.auto_fa;
}

// True if stock attention reads only the cells of a batch's sequences, and not every cell in use.
template <typename Cparams>
auto skips_other_sequences(const Cparams & cparams, Preferred) -> decltype(cparams.fused_kv_rows) {
    return cparams.fused_kv_rows;
}

template <typename Cparams>
bool skips_other_sequences(const Cparams &, Fallback) {
    return false;
}

// Keeps a new context from giving stock attention a list of cells for each sequence.
template <typename Cparams>
auto use_no_cell_lists(Cparams & cparams, Preferred) -> decltype(cparams.auto_fkvr, void()) {
    cparams.auto_fkvr = false;
}

template <typename Cparams>
void use_no_cell_lists(Cparams &, Fallback) {}

// Returns null in a tree whose flash attention takes no such lists.
template <typename... Arguments>
auto flash_attention_over_lists(Preferred, Arguments... arguments) -> decltype(ggml_flash_attn_ext_rows(arguments...)) {
    return ggml_flash_attn_ext_rows(arguments...);
}

template <typename... Arguments>
ggml_tensor * flash_attention_over_lists(Fallback, Arguments...) {
    return nullptr;
}

// Asks for the precision that llama.cpp gives its flash attention.
template <typename Tensor>
auto sum_in_f32(Tensor * attention, Preferred) -> decltype(ggml_prec_set_acc(attention, GGML_PREC_F32), void()) {
    ggml_prec_set_acc(attention, GGML_PREC_F32);
}

template <typename Tensor>
void sum_in_f32(Tensor * attention, Fallback) {
    ggml_flash_attn_ext_set_prec(attention, GGML_PREC_F32);
}

// A cell records its token's id only in a tree that has n-gram embeddings. Elsewhere the id is -1.
template <typename Extra>
auto token_id(const Extra & extra, Preferred) -> decltype(extra.tok) {
    return extra.tok;
}

template <typename Extra>
int32_t token_id(const Extra &, Fallback) {
    return -1;
}

template <typename Extra>
auto set_token_id(Extra & extra, int32_t id, Preferred) -> decltype(extra.tok, void()) {
    extra.tok = id;
}

template <typename Extra>
void set_token_id(Extra &, int32_t, Fallback) {}

// Returns the id that a cell records for an embedding, such as an image's.
template <typename Hparams>
auto embedding_id(const Hparams & hparams, Preferred) -> decltype(hparams.ple_embd_token, int32_t()) {
    return hparams.ple_n_heads > 0 ? hparams.ple_embd_token : -1;
}

template <typename Hparams>
int32_t embedding_id(const Hparams &, Fallback) {
    return -1;
}

// Returns a recurrent layer's state for n-gram embeddings, or null if it has none.
template <typename Memory>
auto ngram_state(const Memory & memory, size_t layer, Preferred) -> typename decltype(memory.p_l)::value_type {
    return memory.p_l[layer];
}

template <typename Memory>
ggml_tensor * ngram_state(const Memory &, size_t, Fallback) {
    return nullptr;
}

// Splits off a micro-batch in which each sequence keeps its last `tail` tokens together. An older tree cannot do that,
// and takes one sequence at a time, as it always does for sequences with rollback snapshots.
template <typename Batch>
auto split_equal(Batch & batch, uint32_t max_tokens, bool sequential, uint32_t tail)
    -> decltype(batch.split_equal(max_tokens, sequential, tail)) {
    return batch.split_equal(max_tokens, sequential, tail);
}

template <typename Batch>
auto split_equal(Batch & batch, uint32_t max_tokens, bool sequential, uint32_t /*tail*/)
    -> decltype(batch.split_equal(max_tokens, sequential)) {
    return batch.split_seq(max_tokens);
}

// Only in newer trees can a micro-batch mix tokens with embeddings, such as an image's.
template <typename Ubatch>
auto is_embedding(const Ubatch & ubatch, uint32_t row, Preferred) -> decltype(ubatch.type, true) {
    return ubatch.type != nullptr && ubatch.type[row] != 0;
}

template <typename Ubatch>
bool is_embedding(const Ubatch &, uint32_t, Fallback) {
    return false;
}

// Older trees refuse an adapter for NVFP4 weights, because they apply its scale after the adapters. That check sees
// only the whole context's adapters, so such weights must not get adapters for single sequences.
inline bool may_refuse_adapters(ggml_type type) {
    return ggml_type_name(type) == std::string_view("nvfp4");
}

// True for the types in which upstream llama.cpp can keep KV. A fork's own type may need more than the op does:
// TurboQuant, for example, rotates the output back inside the function that the op replaces.
inline bool is_upstream_type(ggml_type type) {
    constexpr std::string_view names[] = {"f32",    "f16",    "bf16",  "f8_e4m3", "q8_0",  "q5_0", "q5_1", "q4_0",
                                          "q4_1",   "q2_0",   "q1_0",  "q6_K",    "q5_K",  "q4_K", "q3_K", "q2_K",
                                          "iq4_nl", "iq4_xs", "mxfp4", "nvfp4",   "tq1_0", "tq2_0"};
    return std::find(std::begin(names), std::end(names), ggml_type_name(type)) != std::end(names);
}

} // namespace ggml_paged::by_version
