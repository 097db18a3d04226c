// Hides the differences between versions of llama-common's chat templates.
#pragma once

#include <string>

namespace ggml_paged::by_version {

// Newer trees keep a prompt in parts, to tell the template's text from the user's.
template <typename Prompt>
auto text_of(const Prompt & prompt) -> decltype(prompt.str()) {
    return prompt.str();
}

inline std::string text_of(std::string prompt) {
    return prompt;
}

} // namespace ggml_paged::by_version
