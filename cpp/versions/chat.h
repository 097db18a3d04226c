// Hides the differences between versions of llama-common's chat templates.
#pragma once

#include "cpp/versions/choice.h"

#include <chat.h>

#include <string>
#include <utility>
#include <vector>

namespace ggml_paged::by_version {

// Newer trees keep a prompt in parts, to tell the template's text from the user's.
template <typename Prompt>
auto text_of(const Prompt & prompt) -> decltype(prompt.str()) {
    return prompt.str();
}

inline std::string text_of(std::string prompt) {
    return prompt;
}

using TokenTexts = std::vector<std::pair<llama_token, std::string>>;

// Newer parsers read tokens beside their text, so that spelling out a special token does not count as writing it.
template <typename Format, typename Params = common_chat_parser_params>
auto parse_reply(const Format & format, const llama_vocab * vocabulary, const TokenTexts & reply, bool is_partial,
                 Preferred) -> decltype(Params().generation_prompt.tokens, common_chat_msg()) {
    Params params(format);
    params.parser = format.parser;
    params.generation_prompt = common_chat_input_tokenize(vocabulary, format.generation_prompt);
    decltype(params.generation_prompt) input;
    for (const auto & [token, text] : reply) {
        input.append(text, token);
    }
    return common_chat_parse(input, is_partial, params);
}

template <typename Format, typename Params = common_chat_parser_params>
common_chat_msg parse_reply(const Format & format, const llama_vocab *, const TokenTexts & reply, bool is_partial,
                            Fallback) {
    Params params(format);
    params.reasoning_format = common_params().reasoning_format;
    if (!format.parser.empty()) {
        params.parser.load(format.parser);
    }
    decltype(params.generation_prompt) input;
    for (const auto & [token, text] : reply) {
        input += text;
    }
    return common_chat_parse(input, is_partial, params);
}

} // namespace ggml_paged::by_version
