// The engine's model, with its tokenizer and its LoRA adapters.
#pragma once

#include "cpp/engine/chat/templates.h"
#include "cpp/llama/model_traits.h"

#include <llama-cpp.h>

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ggml_paged {

struct Lora {
    llama_adapter_lora_ptr weights;
    std::string fingerprint;
};

// A LoRA adapter at the scale that a request asks for.
struct Adapter {
    const Lora * lora = nullptr; // Null means no adapter.
    float scale = 0;

    std::pair<uintptr_t, float> key() const { return {reinterpret_cast<uintptr_t>(lora), scale}; }
};

// Loads and owns a decoder-only model. The constructor throws if the file is missing or damaged.
class Model {
public:
    // Under `only_measured` no weight is read or allocated, as in llama.cpp's --fit, so the model cannot run.
    enum class Weights : bool { loaded, only_measured };

    Model(const char * path, int32_t gpu_layers, Weights weights = Weights::loaded);

    llama_model & get() const { return *model_; }
    int32_t vocabulary_size() const { return llama_vocab_n_tokens(vocabulary_); }
    bool has_tokenizer() const { return llama_vocab_type(vocabulary_) != LLAMA_VOCAB_TYPE_NONE; }
    const std::vector<int32_t> & end_tokens() const { return end_tokens_; }

    bool is_causal() const { return has_causal_attention(*model_); }
    enum llama_pooling_type pooling() const { return pooling_of(*model_); }
    int64_t longest_token_bytes() const { return longest_token_bytes_; }

    // Throws on a token outside the vocabulary.
    void check_tokens(const int32_t * tokens, int32_t count, const char * name) const;

    std::vector<int32_t> tokenize(std::string_view text, bool adds_ends = true) const;

    // Tokenizes the pieces as one text, except that no token spans two of them.
    std::vector<int32_t> tokenize_pieces(const std::vector<std::string> & pieces) const;

    // Tokenizes a text that goes on from another, and so gets no start token and no leading space.
    std::vector<int32_t> tokenize_continuation(const std::string & text) const;

    std::string detokenize(const int32_t * tokens, int32_t count) const;

    // Returns a token's text. Unlike detokenize, it spells out a special token.
    std::string piece_of(int32_t token) const;

    // Returns the text of the special token that a function such as llama_vocab_bos gives, or "" if the model has none.
    const char * text_of(llama_token (*special)(const llama_vocab *)) const;

    // The templates are parsed on first use, because many programs need none.
    const ChatTemplates & chat_templates() { return templates_ ? *templates_ : templates_.emplace(*model_); }

    // Returns the adapter's id. A file with the same bytes as an earlier file gets the same id.
    int32_t load_adapter(const char * path);
    Adapter adapter(int32_t id, float scale) const;

private:
    llama_model_ptr model_;
    const llama_vocab * vocabulary_;
    std::vector<int32_t> end_tokens_;
    int64_t longest_token_bytes_ = 0;
    std::deque<Lora> loras_;
    std::optional<ChatTemplates> templates_;
};

} // namespace ggml_paged
