#pragma once

#include <llama-cpp.h>

#include <string>
#include <string_view>
#include <vector>

namespace ggml_paged {

// A model that generates text, and its tokenizer.
class Model {
public:
    Model(const char * path, int32_t gpu_layers);

    llama_model & get() const { return *model_; }
    int32_t vocabulary_size() const { return llama_vocab_n_tokens(vocabulary_); }
    bool has_tokenizer() const { return llama_vocab_type(vocabulary_) != LLAMA_VOCAB_TYPE_NONE; }
    const std::vector<int32_t> & end_tokens() const { return end_tokens_; }

    // Throws on a token outside the vocabulary.
    void check_tokens(const int32_t * tokens, int32_t count, const char * name) const;

    std::vector<int32_t> tokenize(std::string_view text) const;
    std::string detokenize(const int32_t * tokens, int32_t count) const;

private:
    llama_model_ptr model_;
    const llama_vocab * vocabulary_;
    std::vector<int32_t> end_tokens_;
};

} // namespace ggml_paged
