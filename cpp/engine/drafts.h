#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace ggml_paged {

// Prompt lookup: what followed the last few tokens where they first appeared. A text that repeats itself, such as an
// edit of its prompt, goes on so.
inline std::vector<int32_t> look_up_draft(const std::vector<int32_t> & tokens, int32_t most) {
    for (const ptrdiff_t matched : {4, 3, 2}) {
        if (static_cast<ptrdiff_t>(tokens.size()) <= matched) {
            continue;
        }
        const auto found = std::search(tokens.begin(), tokens.end() - 1, tokens.end() - matched, tokens.end());
        if (found != tokens.end() - 1) {
            return {found + matched, found + std::min(matched + most, tokens.end() - found)};
        }
    }
    return {};
}

} // namespace ggml_paged
