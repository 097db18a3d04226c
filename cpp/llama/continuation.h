// Tokenizes a text that goes on from another, and so must get no leading space.
#pragma once

#include "cpp/common/error.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ggml_paged {

// SentencePiece puts a space before every text. A character is put in front to take that space, and its tokens are
// dropped. Another is tried if it merges with `text`, or is not in the vocabulary. Returns nothing if none will do.
template <typename Tokenize>
std::optional<std::vector<int32_t>> tokens_of_continuation(const std::string & text, const Tokenize & tokenize) {
    for (const std::string lead : {"\n", "0", "a", "."}) {
        std::vector<int32_t> alone;
        if (!try_or_skip([&] { alone = tokenize(lead); }) || alone.empty()) {
            continue;
        }
        const std::vector<int32_t> tokens = tokenize(lead + text);
        const auto [in_lead, rest] = std::mismatch(alone.begin(), alone.end(), tokens.begin(), tokens.end());
        if (in_lead == alone.end()) {
            return std::vector<int32_t>(rest, tokens.end());
        }
    }
    return std::nullopt;
}

} // namespace ggml_paged
