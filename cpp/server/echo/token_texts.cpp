#include "cpp/server/echo/token_texts.h"

#include <common.h>

#include <string_view>

namespace ggml_paged {
namespace {

bool adds_a_space(const llama_vocab & vocabulary) {
    const std::vector<llama_token> tokens = common_tokenize(&vocabulary, "a", false);
    return !tokens.empty() && common_token_to_piece(&vocabulary, tokens[0]).substr(0, 1) == " ";
}

// The tokenizer splits a text at special tokens, and may put a space before each part.
bool is_special(const llama_vocab & vocabulary, llama_token token) {
    constexpr int special = LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED | LLAMA_TOKEN_ATTR_UNKNOWN;
    return (llama_vocab_get_attr(&vocabulary, token) & special) != 0;
}

// Replaces each token's text by its part of the prompt. Characters that the tokenizer dropped go to the next token. A
// token that the tokenizer normalised gets an empty text, and its characters go to the next token that is found.
void align(std::vector<std::string> & texts, std::string_view prompt) {
    constexpr size_t max_skipped_bytes = 16;
    size_t unmatched_bytes = 0;
    size_t spaces = 0; // What is left of the prompt starts with this much white space.
    std::string * last = &texts.back();
    for (std::string & text : texts) {
        if (text.empty()) {
            continue;
        }
        last = &text;
        if (spaces == 0) {
            spaces = std::min(prompt.find_first_not_of(" \t\r\n"), prompt.size());
        }
        const size_t found = prompt.substr(0, spaces + unmatched_bytes + max_skipped_bytes + text.size()).find(text);
        unmatched_bytes = found == std::string_view::npos ? unmatched_bytes + text.size() : 0;
        text = prompt.substr(0, found == std::string_view::npos ? 0 : found + text.size());
        prompt.remove_prefix(text.size());
        spaces -= std::min(spaces, text.size());
    }
    *last += prompt;
}

} // namespace

std::vector<std::string> token_texts(const llama_vocab & vocabulary, const std::vector<int32_t> & tokens,
                                     const std::optional<std::string> & prompt) {
    const bool has_added_spaces = adds_a_space(vocabulary);
    std::vector<std::string> texts;
    for (size_t i = 0; i < tokens.size(); ++i) {
        if (tokens[i] < 0 || tokens[i] >= llama_vocab_n_tokens(&vocabulary)) {
            throw std::invalid_argument(
                string_format("the prompt has the token %d, which the vocabulary lacks", tokens[i]));
        }
        const bool is_added =
            (i == 0 && llama_vocab_get_add_bos(&vocabulary) && tokens[i] == llama_vocab_bos(&vocabulary)) ||
            (prompt && i + 1 == tokens.size() && llama_vocab_get_add_eos(&vocabulary) &&
             tokens[i] == llama_vocab_eos(&vocabulary));
        std::string & text = texts.emplace_back(is_added ? "" : common_token_to_piece(&vocabulary, tokens[i]));
        if (has_added_spaces && (i == 0 || is_special(vocabulary, tokens[i - 1])) &&
            !is_special(vocabulary, tokens[i]) && text.substr(0, 1) == " ") {
            text.erase(0, 1);
        }
    }
    if (prompt && !texts.empty()) {
        align(texts, *prompt);
    }
    return texts;
}

} // namespace ggml_paged
