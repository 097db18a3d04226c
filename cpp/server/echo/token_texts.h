// Finds the part of a prompt that each of its tokens stands for. token_texts.cpp is compiled into llama-server.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

struct llama_vocab;

namespace ggml_paged {

// Returns a text for each token, without what the tokenizer adds: a first or last special token, and the space that
// SentencePiece puts before a text. If `prompt` is given, the texts concatenate to exactly that prompt, even where the
// tokenizer drops or normalises characters.
std::vector<std::string> token_texts(const llama_vocab & vocabulary, const std::vector<int32_t> & tokens,
                                     const std::optional<std::string> & prompt);

} // namespace ggml_paged
