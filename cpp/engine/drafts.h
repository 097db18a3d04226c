// Drafts tokens for speculative decoding by prompt lookup, which needs no draft model.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace ggml_paged {

// Finds the first earlier occurrence of the last 4, 3 or 2 tokens, and returns up to `max_tokens` of the tokens that
// followed it. The guess is often right when the output repeats earlier text, as an edit of the prompt does.
inline std::vector<int32_t> look_up_draft(const std::vector<int32_t> & tokens, int32_t max_tokens) {
    for (const ptrdiff_t matched : {4, 3, 2}) {
        if (static_cast<ptrdiff_t>(tokens.size()) <= matched) {
            continue;
        }
        const auto found = std::search(tokens.begin(), tokens.end() - 1, tokens.end() - matched, tokens.end());
        if (found != tokens.end() - 1) {
            return {found + matched, found + std::min(matched + max_tokens, tokens.end() - found)};
        }
    }
    return {};
}

} // namespace ggml_paged
